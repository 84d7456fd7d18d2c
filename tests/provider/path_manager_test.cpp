// The two path managers of one link group, on the simulator's verbs. Both are on its first host.
// Each test needs a fabric and a process to itself.
#include "provider/transport/rdma/path/path_manager.hpp"

#include <gtest/gtest.h>

#include "tests/provider/running_loop.hpp"

namespace ibwsd {
namespace {

using State = PathManager::State;
using Steps = std::vector<std::string>;

// Plays the link group, and notes what its path manager tells it.
struct GroupEnd final : PathUser {
  GroupEnd(CmChannel& channel, Role role)
      : context(loop(), channel, [this](bool one_came_up) { paths.on_rails_changed(one_came_up); }),
        paths(context, *this, role, role == Role::kClient ? "client" : "server", {}) {}

  uint32_t thread() const override { return 0; }
  void on_path_found() override {}
  void on_up() override { steps.emplace_back("up"); }
  void on_lost(const Ending& /*ending*/) override { steps.emplace_back("lost"); }
  // Not a step, since a slow machine makes any search stall.
  void on_stalled(Duration /*searched*/) override { stalled = true; }
  void prepare_move(EventLoop::Task task) override {
    steps.emplace_back("prepare");
    move = std::move(task);
  }
  void on_moving() override { steps.emplace_back("moving"); }
  void on_down(const Ending& last) override {
    steps.emplace_back("down");
    ending = last;
  }
  void on_paths_changed() override {}
  void on_message(const GroupMessage& /*message*/) override {}
  bool has_streams() const override { return streams; }

  bool is(State state) const { return paths.state() == state; }
  RailPair rails() const { return paths.active()->rails(); }
  bool has_standby() {
    ibwsd_info info{};
    paths.describe(info);
    return info.standby.port != 0;
  }
  void break_queue_pair() const { paths.active()->on_link_failed("a test broke it"); }

  CmContext context;
  PathManager paths;
  Steps steps;
  bool streams = true;
  bool stalled = false;
  EventLoop::Task move;
  std::optional<Ending> ending;
};

// As in the library, these last as long as the process.
struct BothEnds {
  CmChannel channel{loop()};
  GroupEnd client{channel, Role::kClient};
  GroupEnd server{channel, Role::kServer};
  std::unique_ptr<RequestListener> listener;
};
BothEnds* both_ends = nullptr;

class PathManagers : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(both_ends, nullptr) << "run one test at a time";
    load_settings();
    loaded_settings.hold_down = std::chrono::hours(1);
    ASSERT_TRUE(load_rdma());
  }
  // The service thread must not use the fabric while the process exits.
  void TearDown() override { loop().stop(); }

  static GroupEnd& client() { return both_ends->client; }
  static GroupEnd& server() { return both_ends->server; }
  static bool both_are(State state) { return client().is(state) && server().is(state); }

  // All that touches a path manager runs on the service thread.
  static void act(const EventLoop::Task& task) { loop().call(task); }
  static void once(
      const std::function<bool()>& condition, const EventLoop::Task& task = [] {}) {
    for (bool done = false; !done;) {
      act([&] {
        done = condition();
        if (done) {
          task();
        }
      });
    }
  }
  static void set_port(int port, const char* state) {
    const std::string command = concat(IBWSD_SIM_PROGRAM, " port a ", port, " ", state);
    ASSERT_EQ(std::system(command.c_str()), 0);
  }

  void connect() {
    act([] {
      both_ends = new BothEnds;
      ASSERT_TRUE(both_ends->channel.open());
      const Endpoint host{.family = AF_INET, .address = {127, 0, 0, 1}};
      auto listener = RequestListener::open(
          both_ends->channel, server().context.host(), {host.to_sockaddr()}, [](CmEvent& event) {
            server().paths.accept(std::move(event.request), *decode<Request>(event.private_data),
                                  {});
          });
      ASSERT_TRUE(listener);
      both_ends->listener = std::move(*listener);
      client().paths.connect_by_address({host, host}, both_ends->listener->port(), RDMA_PS_TCP,
                                        nullptr);
    });
    once([] { return both_are(State::kUp); },
         [&] {
           EXPECT_EQ(std::exchange(client().steps, {}), Steps{"up"});
           EXPECT_EQ(std::exchange(server().steps, {}), Steps{"up"});
           home_ = client().rails();
         });
  }
  void connect_and_prove() {
    connect();
    act([] {
      client().paths.on_peer_proven();
      server().paths.on_peer_proven();
    });
    once([] { return client().paths.knows_rails() && server().paths.knows_rails(); });
  }
  bool is_up_away() const { return both_are(State::kUp) && client().rails() != home_; }

  RailPair home_;
};

TEST_F(PathManagers, FaultBeforeTheProofEndsTheGroup) {
  connect();
  act([] {
    client().break_queue_pair();
    EXPECT_EQ(client().steps, Steps{"down"});
  });
  once([] { return server().is(State::kDown); }, [] { EXPECT_EQ(server().steps, Steps{"down"}); });
}

TEST_F(PathManagers, HangUpStartsNoSearch) {
  connect_and_prove();
  act([] { server().paths.shut_down({IBWSD_REASON_CLOSING, Ending::Kind::kFinal}); });
  once([] { return client().is(State::kDown); }, [] { EXPECT_EQ(client().steps, Steps{"down"}); });
}

TEST_F(PathManagers, FaultWithoutStreamsEndsTheGroup) {
  connect_and_prove();
  act([] {
    client().streams = false;
    client().break_queue_pair();
    EXPECT_EQ(client().steps, (Steps{"lost", "down"}));
    EXPECT_EQ(client().ending.value().detail, "a test broke it");
  });
}

TEST_F(PathManagers, FaultMovesBothEndsToOtherRails) {
  connect_and_prove();
  act([] {
    client().break_queue_pair();
    EXPECT_TRUE(client().is(State::kLost));
  });
  once([] { return both_are(State::kUp); },
       [&] {
         EXPECT_EQ(client().steps, (Steps{"lost", "moving", "up"}));
         EXPECT_NE(client().rails(), home_);
         EXPECT_EQ(server().rails(), (RailPair{client().rails().remote, client().rails().local}));
       });
}

TEST_F(PathManagers, ServerSearchesToo) {
  connect_and_prove();
  act([] { server().break_queue_pair(); });
  once([] { return both_are(State::kUp); },
       [&] {
         EXPECT_EQ(server().steps, (Steps{"lost", "moving", "up"}));
         EXPECT_NE(client().rails(), home_);
       });
}

TEST_F(PathManagers, StandbyTakesOverWithoutASearch) {
  loaded_settings.use_apm = true;
  connect_and_prove();
  once([] { return client().has_standby(); },
       [&] {
         client().break_queue_pair();
         EXPECT_EQ(client().steps, (Steps{"lost", "moving"}));
         EXPECT_NE(client().rails().local, home_.local);
       });
  once([&] { return is_up_away(); });
}

TEST_F(PathManagers, FailbackWaitsForTheGroupAndLosesNothing) {
  loaded_settings.hold_down = std::chrono::milliseconds(1);
  connect_and_prove();
  act([] { client().break_queue_pair(); });
  once([] { return client().move && server().is(State::kUp); },
       [&] {
         EXPECT_EQ(std::exchange(client().steps, {}), (Steps{"lost", "moving", "up", "prepare"}));
         EXPECT_TRUE(is_up_away());
         server().steps.clear();
         client().move();
       });
  once([] { return both_are(State::kUp); },
       [&] {
         EXPECT_EQ(client().steps, (Steps{"moving", "up"}));
         EXPECT_EQ(server().steps, (Steps{"moving", "up"}));
         EXPECT_EQ(client().rails(), home_);
       });
}

TEST_F(PathManagers, PreparedMoveIsVoidOnceAFaultHasUsedItsQueuePair) {
  loaded_settings.hold_down = std::chrono::milliseconds(1);
  connect_and_prove();
  act([] { client().break_queue_pair(); });
  once([] { return client().move != nullptr; },
       [&] {
         client().steps.clear();
         client().break_queue_pair();
         client().move();
         EXPECT_EQ(client().steps, (Steps{"lost", "moving"}));
         EXPECT_EQ(client().rails(), home_);
       });
}

TEST_F(PathManagers, GoesHomeOnlyWhenThatPortIsBack) {
  loaded_settings.hold_down = std::chrono::milliseconds(1);
  connect_and_prove();
  set_port(1, "down");
  once([&] { return is_up_away(); }, [] { EXPECT_FALSE(client().move); });
  set_port(1, "up");
  once([] { return client().move != nullptr; }, [] { client().move(); });
  once([] { return both_are(State::kUp); }, [&] { EXPECT_EQ(client().rails(), home_); });
}

TEST_F(PathManagers, SearchStallsUntilAPortComesUp) {
  connect_and_prove();
  set_port(2, "down");
  set_port(1, "down");
  once([] { return client().stalled && server().stalled; },
       [] { EXPECT_TRUE(both_are(State::kLost)); });
  set_port(2, "up");
  once([&] { return is_up_away(); });
}

}  // namespace
}  // namespace ibwsd
