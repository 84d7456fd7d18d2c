// Whole conversations, under every schedule, under random ones, and under the kernel's.
#include <gtest/gtest.h>

#include <random>
#include <thread>
#include <unordered_set>

#include "tests/provider/stream/world.hpp"

namespace ibwsd::test {
namespace {

using enum Step::Kind;
using Move = World::Move;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

constexpr Step kWriteSome{kWrite, 3};
constexpr Step kReadSome{kRead, 3};
constexpr Step kReadAll{kRead, SIZE_MAX};
constexpr Step kTimeOut{kPause, 300};

enum class Ending {
  kClean,            // No error, and whoever reads to the end has had every byte.
  kHonest,           // A reset may come, but no end with bytes missing.
  kWholeOnceClosed,  // The same, and it is clean if the writer was killed after its close returned.
};

struct Scenario {
  const char* name;
  std::vector<Thread> threads;
  Ending ending = Ending::kClean;
  bool starts_offloaded = true;
  Options options{.hands_over = true};
  bool takes_long = false;
};

void PrintTo(const Scenario& scenario, std::ostream* out) {
  *out << scenario.name;
}

Thread client(std::vector<Step> steps) {
  return {Role::kClient, std::move(steps)};
}

Thread server(std::vector<Step> steps) {
  return {Role::kServer, std::move(steps)};
}

void start(World& world, const Scenario& scenario) {
  world.threads = scenario.threads;
  world.client.start_proof();
  if (scenario.starts_offloaded) {
    world.settle();
  }
  world.client.anchor.blocked = world.server.anchor.blocked = scenario.options.anchor_blocked;
}

std::string judge(const End& end, const End& peer, Ending ending) {
  if (!end.failure.empty() || !end.violation.empty()) {
    return end.failure + end.violation;
  }
  if (std::ranges::any_of(end.links, &FakeLink::trespassed)) {
    return "a write missed the ring";
  }
  if (ending == Ending::kClean && end.error != 0) {
    return "error " + std::to_string(end.error);
  }
  // Bytes that were offered to a call that never returned may have been read too.
  const bool whole =
      peer.killed_early ? end.end_offset >= peer.written : end.end_offset == peer.written;
  if (end.saw_end && end.error == 0 && !whole) {
    return "the end came at " + std::to_string(end.end_offset) + " of " +
           std::to_string(peer.written);
  }
  const bool only_reads = end.written == 0 && peer.anchor.closed && !end.killed_early;
  if (ending == Ending::kWholeOnceClosed && only_reads && !peer.killed_early &&
      (end.received != peer.written || end.error != 0)) {
    return "close had returned, but it read " + std::to_string(end.received) + " and error " +
           std::to_string(end.error);
  }
  return "";
}

std::string judge(const World& world, Ending ending) {
  if (const std::string wrong = judge(world.client, world.server, ending); !wrong.empty()) {
    return "client: " + wrong;
  }
  if (const std::string wrong = judge(world.server, world.client, ending); !wrong.empty()) {
    return "server: " + wrong;
  }
  return world.find_hang();
}

std::string retell(const Scenario& scenario, const std::vector<Move>& schedule) {
  World world(scenario.options);
  start(world, scenario);
  std::string story;
  std::vector<Move> moves;
  for (const Move move : schedule) {
    world.find_moves(moves);
    story += " " + world.name(move);
    world.make(move);
  }
  return story;
}

// A stream cannot be copied, so each branch is reached by replaying the schedule that leads to it.
class Explorer {
 public:
  explicit Explorer(const Scenario& scenario) : scenario_(scenario) {}

  std::string run(size_t most_runs) {
    for (; !branches_.empty() && runs_ < most_runs; ++runs_) {
      std::vector<Move> schedule = std::move(branches_.back());
      branches_.pop_back();
      if (const std::string wrong = follow(schedule); !wrong.empty()) {
        return wrong + ", after" + retell(scenario_, schedule);
      }
    }
    return "";
  }
  bool exhausted() const { return branches_.empty(); }
  size_t states() const { return seen_.size(); }
  size_t runs() const { return runs_; }

 private:
  std::string follow(std::vector<Move>& schedule) {
    World world(scenario_.options);
    start(world, scenario_);
    for (const Move move : schedule) {
      world.find_moves(moves_);
      world.make(move);
    }
    for (world.find_moves(moves_); !moves_.empty(); world.find_moves(moves_)) {
      const bool unharmed = world.client.failure.empty() && world.server.failure.empty() &&
                            world.client.violation.empty() && world.server.violation.empty();
      if (unharmed && !seen_.insert(world.digest()).second) {
        return "";
      }
      for (const Move other : std::span(moves_).subspan(1)) {
        branches_.emplace_back(schedule).push_back(other);
      }
      schedule.push_back(moves_[0]);
      world.make(moves_[0]);
    }
    return judge(world, scenario_.ending);
  }

  const Scenario& scenario_;
  std::vector<std::vector<Move>> branches_{1};
  std::unordered_set<uint64_t> seen_;
  std::vector<Move> moves_;
  size_t runs_ = 0;
};

// Each kind of move gets its own speed, changed now and then, so that some lag far behind.
std::string walk(World& world, std::mt19937& random, size_t largest_amount, std::string* story) {
  std::array<uint32_t, 32> speeds{};
  std::vector<Move> moves;
  for (size_t count = 0; world.find_moves(moves), !moves.empty(); ++count) {
    for (uint32_t& speed : speeds) {
      speed = count == 0 || random() % 64 == 0 ? 1U << random() % 4 * 3 : speed;
    }
    uint32_t total = 0;
    Move chosen = 0;
    for (const Move move : moves) {
      total += speeds[move];
      chosen = random() % total < speeds[move] ? move : chosen;
    }
    const size_t amount = 1 + random() % (random() % 4 == 0 ? 4 : largest_amount);
    if (story != nullptr) {
      *story += " " + world.name(chosen);
    }
    world.make(chosen, amount);
  }
  return story != nullptr ? *story : "";
}

const Thread kCutter = client({{kCut}});

// One direction at a time, so that every schedule can be tried.
std::vector<Scenario> small_scenarios() {
  const Thread writer = client({kWriteSome, {kClose}});
  const Thread reader = server({kReadAll, {kClose}});
  const Thread asker = client({kWriteSome, kReadSome, kWriteSome, {kClose}});
  const Thread answerer = server({kReadSome, kWriteSome, kReadAll, {kClose}});
  const Thread exiter = client({kWriteSome, kReadSome, kWriteSome, {kExiting}, {kExit}});
  const Thread leaver = client({{kLeave}});
  const Thread refiller = server({{kRefill}});
  const Thread mover = client({{kMove}});
  const Thread killer = client({{kKill}});
  const Thread doomed_client = client({{kOwnerDoomed}});
  const Thread doomed_server = server({{kOwnerDoomed}});
  const Thread halted_client = client({{kOwnerHalted}});
  const Thread halted_server = server({{kOwnerHalted}});
  const Thread delayed_client = client({{kOwnerDelayed}});
  const Thread delayed_server = server({{kOwnerDelayed}});
  const auto on_rails = [](const char* name, std::vector<Thread> threads, Options options) {
    options.hands_over = true;
    const bool takes_long = options.rails == 1 && !options.anchor_blocked;
    return Scenario{
        .name = name, .threads = std::move(threads), .options = options, .takes_long = takes_long};
  };
  const auto by_rndv = [](const char* name, std::vector<Thread> troubles, size_t rails = 0) {
    // The first write goes through the ring, and the reader takes the second in two parts.
    troubles.push_back(client({{kWrite, 1}, kWriteSome, {kClose}}));
    troubles.push_back(server({{kRead, 3}, kReadAll, {kClose}}));
    return Scenario{
        .name = name,
        .threads = std::move(troubles),
        .options = {.hands_over = true, .rails = rails, .impatient = false, .uses_rndv = true},
        .takes_long = true};
  };
  const auto with_holders = [](const char* name, std::vector<Thread> threads,
                               bool starts_offloaded = true) {
    const bool moves = threads.size() > 3;
    return Scenario{name,
                    std::move(threads),
                    Ending::kClean,
                    starts_offloaded,
                    {.hands_over = true, .shared = true},
                    !starts_offloaded || moves};
  };
  const auto server_first = [](const char* name, Scenario scenario) {
    scenario.name = name;
    scenario.options.order = Proof::Order::kServerFirst;
    scenario.starts_offloaded = false;
    scenario.takes_long = true;
    return scenario;
  };
  // A strict end sends nothing on the anchor, so these hang unless another link is set up.
  const auto strictly = [](const char* name, Thread trouble) {
    return Scenario{
        name,
        {client({kWriteSome, kReadSome}), server({kReadSome, kWriteSome}), std::move(trouble)},
        Ending::kClean,
        false,
        {.strict = true, .shared = true, .sets_up_again = true},
        true};
  };
  return {
      strictly("StrictClientsOwnerStoppedWithinSetUp", halted_client),
      strictly("StrictServersOwnerStoppedWithinSetUp", halted_server),
      server_first("UrgentByteAndAStrictClientsStoppedOwner", strictly("", delayed_client)),
      server_first("UrgentByteAndAStrictServersStoppedOwner", strictly("", delayed_server)),
      server_first("UrgentByteAndAFault", {"", {writer, reader, kCutter}}),
      server_first(
          "UrgentByteWhoseMarkIsCleared",
          {.threads = {asker, answerer}, .options = {.hands_over = true, .clears_marks = true}}),
      server_first("UrgentByteAndAKill",
                   {"", {client({kWriteSome}), reader, killer}, Ending::kHonest}),
      server_first("UrgentByteAndAKilledOwner", with_holders("", {writer, reader, doomed_server})),
      with_holders("OwnerStopped", {asker, answerer, server({{kOwnerStopped}})}),
      with_holders("ReadersOwnerKilled", {writer, reader, doomed_server}),
      with_holders("WritersOwnerKilled", {asker, answerer, doomed_client}),
      with_holders("OwnerKilledAsItsPeerExits", {exiter, answerer, doomed_server}),
      with_holders("BothOwnersKilled", {writer, reader, doomed_client, server({{kOwnerKilled}})}),
      with_holders("BothOwnersStopped",
                   {asker, answerer, client({{kOwnerStopped}}), server({{kOwnerStopped}})}),
      with_holders("ReadersOwnerKilledDuringAMove", {writer, reader, leaver, doomed_server}),
      with_holders("WritersOwnerKilledDuringAMove", {writer, reader, refiller, doomed_client}),
      with_holders("OwnerStoppedDuringAMove", {writer, reader, leaver, client({{kOwnerStopped}})}),
      with_holders("ReadersOwnerKilledDuringSetUp", {writer, reader, doomed_server}, false),
      with_holders("WritersOwnerKilledDuringSetUp", {writer, reader, doomed_client}, false),
      with_holders("OwnerStoppedDuringSetUp", {writer, reader, server({{kOwnerStopped}})}, false),
      with_holders("ReadersOwnerStoppedWithinACall", {writer, reader, delayed_server}),
      with_holders("WritersOwnerStoppedWithinACall", {asker, answerer, delayed_client}),
      with_holders("ReadersOwnerStoppedWithinAMove", {writer, reader, leaver, delayed_server}),
      with_holders("WritersOwnerStoppedWithinAMove", {writer, reader, refiller, halted_client}),
      with_holders("ReadersOwnerStoppedWithinSetUp", {writer, reader, halted_server}, false),
      with_holders("WritersOwnerStoppedWithinSetUp", {writer, reader, delayed_client}, false),
      server_first("UrgentByteAndAStoppedOwner",
                   with_holders("", {writer, reader, delayed_server})),
      by_rndv("RndvCancelled", {client({{kRndvCancel}})}),
      by_rndv("RndvGivenUpByItsReader", {server({{kRndvCancel}})}),
      by_rndv("RndvAndAFault", {kCutter}),
      by_rndv("RndvAndAMoveToTheAnchor", {refiller}),
      by_rndv("RndvAndARailMove", {server({{kMove}})}, 1),
      {"Fault", {asker, answerer, kCutter}},
      {"CrossingMoves", {writer, reader, leaver, refiller}},
      {"FaultDuringCrossingMoves", {writer, reader, leaver, refiller, kCutter}},
      {"FaultDuringAMove", {asker, answerer, refiller, kCutter}},
      {"TimeOutDuringAMove", {writer, reader, server({{kRefill}, kTimeOut})}},
      {"HalfCloseDuringAMoveAndAFault",
       {client({kWriteSome, {kShutDown}, kReadAll, {kClose}}),
        server({kReadAll, kWriteSome, {kClose}}), leaver, kCutter}},
      {"ExitDuringAMoveAndAFault", {exiter, answerer, refiller, kCutter}},
      {"SpillAfterAFault", {asker, answerer, server({{kSpill}}), kCutter}},
      on_rails("FaultWithASecondRail", {writer, reader, kCutter}, {.rails = 1}),
      on_rails("FaultWithASecondRailAndNoAnchor", {asker, answerer, kCutter},
               {.rails = 1, .anchor_blocked = true}),
      on_rails("TwoRailMovesAFaultAndAClose", {writer, reader, mover, server({{kMove}}), kCutter},
               {.rails = 2, .impatient = false}),
      on_rails("RailMoveCrossingALeaveAndAFault", {writer, reader, mover, refiller, kCutter},
               {.rails = 1, .impatient = false}),
      on_rails("ExitDuringARailMove",
               {client({kWriteSome, {kExiting}, {kExit}}), reader, server({{kMove}})},
               {.rails = 1}),
      on_rails("CloseDuringARailMoveThatLacksMemory",
               {writer, reader, server({{kStarve, 1}, {kMove}})}, {.rails = 1, .impatient = false}),
      on_rails("ExitDuringARailMoveThatLacksMemory",
               {client({kWriteSome, {kExiting}, {kExit}}), reader, server({{kStarve, 1}, {kMove}})},
               {.rails = 1, .impatient = false}),
      {"KillAndAFault", {writer, reader, killer, kCutter}, Ending::kWholeOnceClosed},
      {"KillOfAQuietWriterAndAFault",
       {client({kWriteSome, {kPause, 3}, kWriteSome}), reader, killer, kCutter},
       Ending::kHonest},
      {"KillDuringAMove", {writer, reader, killer, refiller}, Ending::kWholeOnceClosed},
      {"KillDuringSetUp", {client({kWriteSome}), reader, killer}, Ending::kHonest, false},
      {"FailedExecAndATimeOut",
       {client({{kExec}, {kTakeBack}, kWriteSome, {kLeave}, kTimeOut, {kClose}}), reader, kCutter}},
      {"FaultDuringSetUp",
       {client({kWriteSome}), server({kReadSome}), kCutter},
       Ending::kClean,
       false},
  };
}

std::vector<Scenario> large_scenarios() {
  return {
      {"HalfClose",
       {client({kWriteSome, kWriteSome, {kShutDown}, kReadAll, {kClose}}),
        server({kWriteSome, kReadAll, kWriteSome, {kClose}})}},
      {"HalfCloseWithoutAByte",
       {client({kReadSome, {kShutDown}, kReadAll, {kClose}}),
        server({kWriteSome, kReadAll, kWriteSome, {kClose}})}},
      {"ClientCloses",
       {client({kWriteSome, kReadSome, kWriteSome, kWriteSome, {kClose}}),
        server({kReadSome, kWriteSome, kReadAll, {kClose}})}},
      {"ServerCloses", {client({kReadAll, {kClose}}), server({kWriteSome, kWriteSome, {kClose}})}},
      {"Exit",
       {client({kWriteSome, kReadSome, kWriteSome, {kExiting}, {kExit}}),
        server({kReadSome, kWriteSome, kReadAll, {kClose}})}},
      {"FailedExec",
       {client({kWriteSome, {kExec}, {kTakeBack}, kWriteSome, kReadSome, {kClose}}),
        server({kReadSome, kReadSome, kWriteSome, kReadAll, {kClose}})}},
      {"Exec",
       {client({kWriteSome, kReadSome, kWriteSome, {kExec}, {kExit}}),
        server({kReadSome, kWriteSome, kReadAll, {kClose}})},
       Ending::kHonest},
      {"CloseWithUnreadData",
       {client({kWriteSome, kWriteSome, {kClose}}), server({kWriteSome, kReadAll, {kClose}})},
       Ending::kHonest},
      {"Kill",
       {client({kWriteSome, kReadSome, kWriteSome, {kKill}}),
        server({kWriteSome, kReadAll, {kClose}})},
       Ending::kHonest},
      {"ClientKilledAtAnyPoint",
       {client({kWriteSome, kReadSome, {kPause, 3}, kWriteSome, kWriteSome, {kClose}}),
        server({kWriteSome, kReadAll, {kClose}}), client({{kKill}})},
       Ending::kHonest},
      {"ServerKilledAtAnyPoint",
       {server({kWriteSome, {kPause, 3}, kWriteSome, kWriteSome, {kClose}}),
        client({kReadAll, {kClose}}), server({{kKill}})},
       Ending::kWholeOnceClosed},
  };
}

// The anchors split sends often or seldom, and half of the programs write only look-alikes.
Options with_random_anchors(Options options, std::mt19937& random) {
  constexpr std::array<size_t, 3> kBuffers{5, 100, 1000};
  options.anchor_buffer = kBuffers[random() % kBuffers.size()];
  if (random() % 2 == 0) {
    options.mimics_signs = random();
  }
  return options;
}

void add_troubles(Scenario& scenario, std::mt19937& random) {
  const std::array troubles{kCutter,
                            server({{kCut}}),
                            client({{kRndvCancel}}),
                            server({{kRndvCancel}}),
                            client({{kMove}}),
                            server({{kMove}}),
                            client({{kLeave}}),
                            server({{kLeave}}),
                            client({{kRefill}, {kSpill}}),
                            server({{kRefill}, {kSpill}}),
                            client({{kStarve, random() % 2}, {kMove}}),
                            server({{kStarve, random() % 2}, {kMove}}),
                            client({{kPause, 3}, kTimeOut}),
                            server({{kPause, 3}, kTimeOut})};
  for (size_t count = random() % 5; count > 0; --count) {
    scenario.threads.push_back(troubles[random() % troubles.size()]);
  }
  const bool uses_rndv = random() % 3 == 0;
  const bool shared = random() % 2 == 0;
  if (shared) {
    const std::array fates{kOwnerKilled, kOwnerStopped, kOwnerDoomed,
                           kOwnerDoomed, kOwnerHalted,  kOwnerDelayed};
    const Step fate{fates[random() % (uses_rndv ? 2 : fates.size())]};
    const bool hits_client = random() % 2 == 0;
    scenario.threads.push_back(hits_client ? client({fate}) : server({fate}));
    if (random() % 2 == 0) {
      const Step peers_fate{fates[random() % 2]};
      scenario.threads.push_back(hits_client ? server({peers_fate}) : client({peers_fate}));
    }
  }
  scenario.starts_offloaded = random() % 2 == 0;
  scenario.options = with_random_anchors(
      {.link_depth = 1 + random() % 4,
       .hands_over = random() % 4 != 0,
       .rails = random() % 3,
       .uses_rndv = uses_rndv,
       .shared = shared || random() % 4 == 0,
       .corked = random() % 4 == 0,
       .order = random() % 2 == 0 ? Proof::Order::kClientFirst : Proof::Order::kServerFirst},
      random);
}

class EverySchedule : public testing::TestWithParam<Scenario> {};
class RandomSchedules : public testing::TestWithParam<Scenario> {};

TEST_P(EverySchedule, Holds) {
  // The sanitizers are too slow for all of it, and what they look for shows in a part.
  Explorer explorer(GetParam());
  // Two set-ups in a row have too many orders for any run, and so get random ones as well.
  const bool whole = !GetParam().takes_long ||
                     (std::getenv("EXPLORE_ALL") != nullptr && !GetParam().options.sets_up_again);
  ASSERT_EQ(explorer.run(kSanitized ? 2'000 : whole ? SIZE_MAX : 50'000), "");
  EXPECT_TRUE(kSanitized || !whole || explorer.exhausted());
  std::cout << explorer.states() << " states, " << explorer.runs() << " runs\n";
}

// --gtest_shuffle with --gtest_repeat tries other seeds.
uint32_t first_seed() {
  return GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() * 40'000U : 0;
}

TEST_P(RandomSchedules, Hold) {
  std::mt19937 random(first_seed());
  for (int round = 0; round < (kSanitized ? 500 : 5'000); ++round) {
    Scenario scenario = GetParam();
    add_troubles(scenario, random);
    World world(scenario.options);
    start(world, scenario);
    std::string story;
    walk(world, random, 64, &story);
    ASSERT_EQ(judge(world, scenario.ending), "")
        << "round " << round << ", offloaded " << scenario.starts_offloaded << ", buffer "
        << scenario.options.anchor_buffer << ":" << story;
  }
}

INSTANTIATE_TEST_SUITE_P(, EverySchedule, testing::ValuesIn(small_scenarios()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, RandomSchedules, testing::ValuesIn(large_scenarios()),
                         testing::PrintToStringParamName());

// Gives what went wrong, and how.
std::string walk_with_lost_owners(World& world, std::mt19937& random) {
  const std::array fates{kOwnerKilled, kOwnerStopped, kOwnerHalted, kOwnerDelayed};
  for (const Role role : {Role::kClient, Role::kServer}) {
    if (random() % 4 != 0) {
      world.threads.push_back(
          {role, {{kPause, random() % 2 * 100}, {fates[random() % fates.size()]}}});
    }
  }
  world.client.start_proof();
  std::string story;
  walk(world, random, 64, &story);
  const std::string wrong = judge(world, Ending::kClean);
  return wrong.empty() ? wrong : wrong + ", after" + story;
}

// Each link's signs may come late, while the next is being set up.
TEST(RandomWalk, SetUpGoesOnAfterOwnersAreKilledOrStopped) {
  std::mt19937 random(first_seed());
  for (int round = 0; round < (kSanitized ? 500 : 10'000); ++round) {
    World world(with_random_anchors(
        {.strict = round % 2 == 0,
         .shared = true,
         .sets_up_again = true,
         .order = random() % 2 == 0 ? Proof::Order::kClientFirst : Proof::Order::kServerFirst},
        random));
    const size_t size = 1 + random() % 3;
    world.threads = {client({{kWrite, size}, {kRead, size}, {kWrite, size}}),
                     server({{kRead, size}, {kWrite, size}, {kRead, size}})};
    ASSERT_EQ(walk_with_lost_owners(world, random), "") << "round " << round;
  }
}

// A FIN would leave a strict end no way to answer.
TEST(RandomWalk, HalfClosedConnectionGetsItsNextLink) {
  const std::array<std::optional<Role>, 3> lenient{std::nullopt, Role::kClient, Role::kServer};
  std::mt19937 random(first_seed());
  for (int round = 0; round < (kSanitized ? 500 : 10'000); ++round) {
    World world(with_random_anchors(
        {.strict = true,
         .lenient = lenient[round % lenient.size()],
         .shared = true,
         .sets_up_again = true,
         .order = random() % 2 == 0 ? Proof::Order::kClientFirst : Proof::Order::kServerFirst},
        random));
    const auto [asker, answerer] = random() % 2 == 0 ? std::pair(Role::kClient, Role::kServer)
                                                     : std::pair(Role::kServer, Role::kClient);
    world.threads = {{asker, {kReadSome, {kWrite, random() % 2 * 3}, {kShutDown}, kReadAll}},
                     {answerer, {kWriteSome, kReadAll, kWriteSome, kReadAll, {kShutDown}}}};
    ASSERT_EQ(walk_with_lost_owners(world, random), "") << "round " << round;
  }
}

TEST(RandomWalk, LargeTransfersSurviveGrowthMovesAndFaults) {
  uint64_t fetched = 0;
  std::mt19937 random(first_seed());
  // Few rounds get as far as a rendezvous, and the short run must have one too.
  for (int round = 0; round < (kSanitized && fetched > 0 ? 20 : 200); ++round) {
    World world({.anchor_buffer = 1000 + random() % 100'000,
                 .link_depth = 1 + random() % 8,
                 .hands_over = true,
                 .rails = random() % 3,
                 .uses_rndv = round % 2 == 1});
    for (const Role role : {Role::kClient, Role::kServer}) {
      const auto some = [&] { return random() % 500'000 + 1; };
      const std::array<Step, 9> troubles{{{kCut},
                                          {kRndvCancel},
                                          {kMove},
                                          {kMove},
                                          {kLeave},
                                          {kRefill},
                                          kTimeOut,
                                          {kPause, 1},
                                          {kPause, 3}}};
      const auto trouble = [&] { return troubles[random() % troubles.size()]; };
      world.threads.push_back({role, {{kWrite, some()}, trouble(), {kWrite, some()}, {kShutDown}}});
      world.threads.push_back({role, {{kRead, some()}, trouble(), kReadAll}});
    }
    for (End* end : {&world.client, &world.server}) {
      for (FakeLink& link : end->links) {
        link.allocations_left = static_cast<int>(random() % 24);
      }
    }
    world.client.start_proof();
    walk(world, random, 30'000, nullptr);
    ASSERT_EQ(judge(world, Ending::kClean), "") << "round " << round;
    ASSERT_TRUE(world.client.saw_end && world.server.saw_end) << "round " << round;
    fetched += world.client.link.bytes_fetched + world.server.link.bytes_fetched;
  }
  EXPECT_GT(fetched, 0);
}

// Each thread is one end's program and the other end's service thread. A ring is written under the
// wire's lock and read under the stream's, so only credits keep the two apart.
TEST(TwoThreads, RingsAreNeverWrittenWhileTheyAreRead) {
  constexpr uint64_t kTotal = 4 << 20;
  World world({.hands_over = true});
  world.offload();
  const std::array ends{&world.client, &world.server};
  std::array<std::mutex, 2> locks;
  std::atomic<int> finished = 0;

  const auto run = [&](size_t own) {
    End& end = *ends[own];
    End& other = *ends[1 - own];
    for (bool done = false; finished < 2; std::this_thread::yield()) {
      if (const std::lock_guard hold(locks[own]); !done) {
        if (end.written == kTotal) {
          end.shut_down();
        } else {
          end.write(std::min<uint64_t>(kTotal - end.written, 30'011));
        }
        end.read(20'011);
        if (end.received > kTotal * 3 / 4) {
          end.leave(own == 0);
        }
        done = (end.saw_end && end.written == kTotal) || end.error != 0;
        if (done) {
          end.shut_down();
          ++finished;
        }
      }
      const std::lock_guard hold(locks[1 - own]);
      for (const Event event : kEvents) {
        while (other.can(event)) {
          other.run(event);
        }
      }
    }
  };
  std::thread second(run, 1);
  run(0);
  second.join();

  EXPECT_EQ(judge(world, Ending::kClean), "");
  EXPECT_EQ(world.client.received + world.server.received, 2 * kTotal);
  EXPECT_GT(world.client.link.bytes_written + world.server.link.bytes_written, kTotal / 2);
}

}  // namespace
}  // namespace ibwsd::test
