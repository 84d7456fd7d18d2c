// A link's messages: their parsers, and what a stream and a book of rails make of them.
#include "provider/transport/rdma/path/apm.hpp"
#include "provider/transport/rdma/path/rail_table.hpp"
#include "tests/fuzz/scene.hpp"
#include "tests/fuzz/targets.hpp"

namespace ibwsd::fuzz {
namespace {

// `flag_at` is where the message has a flag: any byte but 0 is true, and comes back as 1.
template <typename Message>
bool survives_round_trip(Bytes bytes, std::optional<size_t> flag_at) {
  const std::optional<Message> message = Message::decode(bytes);
  if (!message) {
    return false;
  }
  require(bytes.size() >= Message::kSize, "a message cut short is refused");
  auto encoded = message->encode();
  if (flag_at && encoded[*flag_at] == std::byte{1} && bytes[*flag_at] != std::byte{0}) {
    encoded[*flag_at] = bytes[*flag_at];
  }
  require(std::ranges::equal(encoded, bytes.first(Message::kSize)), "no field is altered");
  return true;
}

void check_parsers(Bytes bytes) {
  const std::array accepted{survives_round_trip<RecordFrame>(bytes, 1),
                            survives_round_trip<PathMessage>(bytes, std::nullopt),
                            survives_round_trip<RailMessage>(bytes, 2)};
  require(std::ranges::count(accepted, true) <= 1, "a message has one meaning");
}

void tell_of_rails(Input& input) {
  const std::vector<Gid> own{{{0xfe, 0x80}, {1}}, {{}, {0, 0, 0xff, 0xff, 192, 0, 2, 1}}};
  const size_t down = input.below(own.size() + 1);
  RailTable rails([&](const Gid& rail) { return down == own.size() || rail != own[down]; });
  rails.set_own(own, {.infiniband = input.flag()});
  while (!input.empty()) {
    std::array<std::byte, RailMessage::kSize> bytes{std::byte{RailMessage::kType}};
    std::ranges::copy(input.bytes(input.below(bytes.size())), bytes.begin() + 1);
    if (const auto message = RailMessage::decode(bytes)) {
      rails.learn(*message);
    }
    if (!rails.known()) {
      continue;
    }
    const auto pairs = rails.ranked(rails.standby_for(rails.home()), input.flag());
    require(pairs.size() <= own.size() * RailMessage::kMostRails, "the peer's rails are bounded");
    for (const RailPair& pair : pairs) {
      require(std::ranges::count(own, pair.local) == 1 && pair.remote != Gid{},
              "a pair leads from a rail of ours to one that the peer named");
    }
  }
}

void lie_to_stream(Input& input, Scene::Liar liar) {
  Scene scene(input, liar);
  while (!input.empty()) {
    const size_t choice = input.below(16);
    if (choice < 12) {
      scene.honest_step();
    } else if (choice < 15) {
      scene.forge_control();
    } else {
      scene.forge_imm();
    }
  }
  scene.finish();
}

}  // namespace

void control(Bytes bytes) {
  check_parsers(bytes);
  Input input(bytes);
  const size_t choice = input.below(8);
  if (choice == 0) {
    tell_of_rails(input);
  } else {
    lie_to_stream(input, choice < 3 ? Scene::Liar::kStranger : Scene::Liar::kPeer);
  }
}

}  // namespace ibwsd::fuzz
