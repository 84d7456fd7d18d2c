// What frames a stream's bytes: the immediate data and length of a write into the ring, and the
// header of a replay on the anchor.
#include "tests/fuzz/scene.hpp"
#include "tests/fuzz/targets.hpp"

namespace ibwsd::fuzz {
namespace {

// A replay whose outcome follows from its header alone.
bool ready_for_header(const Scene& scene) {
  const auto settled = [](const test::End& end) {
    return !end.closed && !end.rndv_receives() && end.stream != nullptr && end.stream->can_move() &&
           !end.stream->moving() && !end.stream->shut() &&
           !end.stream->sender().fallback_probe_sent() && end.stream->receiver().on_ring() &&
           !end.uses_rndv();
  };
  return !scene.lied() && settled(scene.victim) && settled(scene.peer);
}

void send_all(Scene& scene, size_t size, Input& input) {
  // A spent input would otherwise move megabytes a byte at a time.
  const auto amount = [&] { return input.empty() ? test::End::kLargestCall : input.size(); };
  test::End& peer = scene.peer;
  for (const uint64_t end = peer.written + size; peer.written < end;) {
    const IoResult sent = peer.write(std::min<size_t>(end - peer.written, amount()));
    if (sent < 0 && sent != -EAGAIN) {
      return;
    }
    scene.settle();
    scene.victim.read(amount());
  }
}

// The peer comes back to the anchor with a header of its choice, some bytes, and a FIN.
void replay_by_hand(Scene& scene, Input& input) {
  test::End& victim = scene.victim;
  test::End& peer = scene.peer;
  const uint64_t in_ring = victim.stream->receiver().received();
  const uint64_t consumed = victim.stream->receiver().consumed();
  const uint64_t before_link = victim.received - consumed;
  const Token secret = test::End::secrets_of(scene.victim_role()).move_secret;
  ReplayHeader header{.marker = input.number<std::byte>(),
                      .secret = secret,
                      .epoch = static_cast<uint32_t>(input.around({2, 1})),
                      .offset = input.around({consumed, in_ring, 0}),
                      .end = input.around({in_ring, in_ring + 100}),
                      .takeover = input.below(4) == 3};
  if (input.below(8) == 7) {
    header.secret[input.below(secret.size())] ^= input.number<std::byte>();
  }
  const auto encoded = header.encode();
  // The top bit of the end offset marks a takeover.
  header = ReplayHeader::decode(encoded);
  const bool legal = header.secret == secret && header.epoch > 1 && header.offset <= header.end &&
                     header.offset <= in_ring && (header.takeover || header.end >= in_ring);
  if (legal && header.end < in_ring) {
    // What follows such a replay follows whatever the reader has.
    header.offset += in_ring - header.end;
    header.end = in_ring;
  }
  const uint64_t start = std::min(header.offset, in_ring);
  const uint64_t end = std::clamp(input.around({header.end, in_ring}), start, in_ring + 10'000);

  std::ranges::for_each(peer.links, &test::FakeLink::stop);
  std::destroy_at(std::exchange(peer.stream, nullptr));
  IoCursor from(encoded);
  peer.anchor.send(from, 0);
  peer.written = before_link + start;
  send_all(scene, end - start, input);
  peer.shut_down();

  const IoResult last = scene.read_all(victim);
  require(victim.failure.empty(), "a replay gives the right bytes");
  require(victim.violation.empty() == legal, "a wrong header, and no other, is a violation");
  if (legal) {
    require(victim.received == before_link + std::max(in_ring, end), "a replay loses no byte");
    require((last == 0 && victim.error == 0) == (end >= header.end),
            "a replay that is cut short, and no other, ends in an error");
  } else {
    require(victim.received <= before_link + in_ring, "no byte follows a wrong header");
    require(victim.error == ECONNRESET, "a wrong header resets the stream");
  }
}

}  // namespace

void replay(Bytes bytes) {
  Input input(bytes);
  Scene scene(input, Scene::Liar::kPeer);
  while (!input.empty()) {
    const size_t choice = input.below(32);
    if (choice < 27) {
      scene.honest_step();
    } else if (choice < 29) {
      scene.forge_imm();
    } else if (choice == 29) {
      scene.forge_anchor_bytes();
    } else if (scene.settle(); ready_for_header(scene)) {
      return replay_by_hand(scene, input);
    }
  }
  scene.finish();
}

}  // namespace ibwsd::fuzz
