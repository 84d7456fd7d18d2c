// Every order of OffloadFsm's events, against a model of the rest of the socket.
#include "provider/socket/offload_fsm.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <set>

namespace ibwsd {
namespace {

using namespace std::chrono_literals;
using Fsm = OffloadFsm;
using FsmState = Fsm::State;
using StreamUse = Fsm::Conditions::Stream;

constexpr int64_t kMuchTraffic = 1 << 20;
// The sanitizers are too slow for all of it, and what they look for shows in a part.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr size_t kMostStates = 500;
#else
constexpr size_t kMostStates = SIZE_MAX;
#endif

// A socket around the machine. An action whose answer needs the lock dropped stays pending, so that
// any other event may come in between.
struct SocketModel {
  explicit SocketModel(const FallbackPolicy& chosen) : fsm(chosen), policy(chosen) {}

  template <typename Event, typename... Arguments>
  void raise(Event event, const Arguments&... arguments) {
    const FsmState before = fsm.state();
    (fsm.*event)(is, arguments...);
    const FsmState after = fsm.state();
    require(after == before || Fsm::allows(before, after) || (after == FsmState::kIdle && restarts),
            "an illegal transition");
    require(before != FsmState::kKernel || after == before || restarts, "kKernel was left");
    const uint32_t actions = fsm.take_actions().bits;
    for (uint32_t left = actions; left != 0; left &= left - 1) {
      carry_out(static_cast<Fsm::Action>(left & -left));
    }
  }

  void carry_out(Fsm::Action action) {
    switch (action) {
      case Fsm::kStopServingPeer:
        require(std::exchange(is.peer_needs_link, false), "no peer was served");
        is.shut = is.sends_finished;
        return;
      case Fsm::kSetUpTimer:
        return require(policy.strict || is.peer_needs_link, "a set-up needs no timer");
      case Fsm::kCancelShm:
        return require(std::exchange(advertised, false), "nothing to withdraw");
      case Fsm::kCancelRdma:
        connecting = false;
        return;
      case Fsm::kLogFallback:
      case Fsm::kAnnounceOff:
      case Fsm::kWakeConnect:
      case Fsm::kSetLookTimer:
        return;
      case Fsm::kSetRequestTimer:
        return require(policy.strict || is.peer_needs_link,
                       "a request is awaited that need not come");
      case Fsm::kFailConnection:
        failed = true;
        return require(policy.strict, "a connection was failed that could have fallen back");
      case Fsm::kLeaveLink:
        return require(is.stream != StreamUse::kNone && !policy.strict, "nothing to leave");
      case Fsm::kDropStream:
        require(is.stream != StreamUse::kNone && !linked, "a stream was dropped that is needed");
        return renews() ? renew_stream() : drop_stream();
      case Fsm::kPassThrough:
        is.passthrough = true;
        require(!policy.strict || failed || excused, "strict bytes were let onto the kernel");
        return require(is.stream == StreamUse::kNone, "a stream was bypassed");
      case Fsm::kHoldSends:
        require((is.stream == StreamUse::kNone || renews()) && policy.strict,
                "sends were held needlessly");
        is.stream = scarce ? StreamUse::kNone : StreamUse::kHadNoLink;
        return raise(&Fsm::on_sends_held, !scarce);
      case Fsm::kOpenRdma:
      case Fsm::kOpenShm:
        pending |= action;
        return;
      case Fsm::kLookForPeer:
        return raise(&Fsm::on_peer_sought, peer_is_local);
      case Fsm::kRequestRdma:
      case Fsm::kRequestRedirect:
      case Fsm::kRequestShm:
        require(!fsm.is_earning() || fsm.role() == Role::kServer, "a link was not earned");
        require(!policy.strict || is.stream != StreamUse::kNone, "strict sends were not held");
        require(action != Fsm::kRequestShm || policy.shm, "shared memory is off");
        require(!fsm.is_off() || (fsm.role() == Role::kServer && action != Fsm::kRequestShm),
                "a link was asked for while offload is turned off");
        asked = true;
        (action == Fsm::kRequestShm ? advertised : connecting) = fsm.role() == Role::kClient;
        return;
    }
  }

  void drop_stream() {
    is.stream = StreamUse::kNone;
    is.shut = is.sends_finished = is.peer_needs_link = false;
  }
  bool renews() const { return is.awaits_sign || is.peer_needs_link; }
  void renew_stream() {
    is.stream = StreamUse::kHadNoLink;
    raise(&Fsm::on_sends_held, true);
  }
  void require(bool condition, const char* otherwise) { fault = condition ? fault : otherwise; }

  void check() {
    const FsmState state = fsm.state();
    require(state != FsmState::kActive || linked, "active without a link");
    require(!linked || state == FsmState::kActive || state == FsmState::kKernel, "a link unknown");
    require(!is.passthrough || state == FsmState::kKernel, "bypassed, yet a link may come");
    require(!advertised || (fsm.is_discovering() && !is.closed), "an advertisement was left up");
    require(state != FsmState::kDiscovering || fsm.follows_use(), "discovering, but never looks");
    require(state != FsmState::kConnecting || connecting || is.closed, "connecting, but unasked");
    require(state != FsmState::kKernel || !fsm.awaits_path() || excused, "connect would hang");
    require(!connecting || !(is.closed || is.passthrough), "a request was never cancelled");
    require(!is.peer_needs_link || state != FsmState::kKernel, "a FIN would be withheld for ever");
    require(fsm.reason() != IBWSD_REASON_NONE, "no reason to give");
  }

  auto key() const {
    const std::array bits{fsm.awaits_path(),
                          fsm.is_earning(),
                          fsm.is_off(),
                          fsm.may_discover(),
                          fsm.barred(IBWSD_REASON_NONE),
                          fsm.is_dormant(0),
                          fsm.links() > 0,
                          fsm.role() == Role::kClient,
                          fsm.reason() == IBWSD_REASON_PROOF_FAILED,
                          is.passthrough,
                          is.closed,
                          is.shared,
                          is.shut,
                          is.sends_finished,
                          is.peer_needs_link,
                          asked,
                          linked,
                          advertised,
                          connecting,
                          failed,
                          excused,
                          rdma_failed,
                          peer_is_local};
    return std::tuple(fsm.state(), is.stream, pending, bits);
  }

  Fsm fsm;
  FallbackPolicy policy;
  Fsm::Conditions is{.ends_known = true};
  uint32_t pending = 0;
  bool asked = false;  // A link may come after that, even if it has been cancelled since.
  bool linked = false;
  bool advertised = false;
  bool connecting = false;
  bool failed = false;
  bool excused = false;  // The program or the rules have chosen the kernel.
  bool rdma_failed = false;
  bool peer_is_local = false;
  // These two last for one step, as does `is.awaits_sign`.
  bool scarce = false;
  bool restarts = false;
  const char* fault = nullptr;
};

struct FsmStep {
  std::string name;
  std::function<void(SocketModel&)> take;
};

void add_program_steps(std::vector<FsmStep>& steps) {
  for (const Role role : {Role::kClient, Role::kServer}) {
    for (const int kind : {0, 1, 2, 3}) {
      steps.push_back({"connected", [=](SocketModel& m) {
                         m.excused |= kind == 2;
                         if (!m.is.closed) {
                           m.raise(&Fsm::on_connected,
                                   Fsm::Start{role, kind == 2, true, kind % 3 * 64, {}, kind == 3});
                         }
                       }});
    }
  }
  for (const int64_t worth : {int64_t{0}, kMuchTraffic}) {
    steps.push_back({"use", [=](SocketModel& m) {
                       m.is.worth = worth;
                       if (!m.is.closed) {
                         m.raise(&Fsm::on_use);
                       }
                     }});
  }
  steps.push_back({"set up now", [](SocketModel& m) {
                     if (m.fsm.role() == Role::kServer || m.fsm.awaits_path()) {
                       m.raise(&Fsm::on_set_up_now);
                     }
                   }});
  steps.push_back({"shutdown", [](SocketModel& m) {
                     m.excused = true;
                     m.is.sends_finished = m.is.stream != StreamUse::kNone;
                     m.is.shut = m.is.sends_finished && !m.is.peer_needs_link;
                     if (!m.is.sends_finished) {
                       m.raise(&Fsm::on_barred, IBWSD_REASON_CLOSING);
                     }
                   }});
  steps.push_back({"off", [](SocketModel& m) { m.raise(&Fsm::on_turned_off); }});
  steps.push_back({"on", [](SocketModel& m) { m.raise(&Fsm::on_turned_on); }});
  steps.push_back({"unseen use", [](SocketModel& m) {
                     // A socket that is not connected fails its connect instead.
                     m.excused |= m.fsm.state() == FsmState::kIdle;
                     m.raise(&Fsm::on_unseen_use);
                   }});
  // No call is in progress at the last close, and so no action is pending.
  steps.push_back({"close", [](SocketModel& m) {
                     if (m.pending == 0) {
                       m.is.closed = true;
                       m.is.peer_needs_link = false;
                       m.raise(&Fsm::on_closed);
                     }
                   }});
  steps.push_back({"abort", [](SocketModel& m) {
                     m.excused = m.failed = true;
                     m.raise(&Fsm::on_aborted);
                   }});
  for (const auto event : {&Fsm::on_disconnected, &Fsm::on_connect_failed}) {
    steps.push_back({"start again", [=](SocketModel& m) {
                       if (m.failed && !m.linked && !m.is.closed && !m.is.shared) {
                         m.drop_stream();
                         m.restarts = true;
                         m.asked = false;
                         m.raise(event);
                         m.is.passthrough = m.fsm.state() != FsmState::kIdle;
                         m.failed = m.is.passthrough;
                       }
                     }});
  }
}

void add_answers(std::vector<FsmStep>& steps) {
  for (const int variant : {0, 1, 2, 3, 4, 5, 6}) {
    steps.push_back({"rdma opened", [=](SocketModel& m) {
                       const int error = variant == 0 ? ENODEV : variant == 1 ? EAGAIN : 0;
                       m.scarce = variant == 2;
                       m.is.ends_local = variant == 0 || variant == 3;
                       m.is.ends_known = variant != 4;
                       if ((m.pending & Fsm::kOpenRdma) != 0) {
                         m.pending &= ~Fsm::kOpenRdma;
                         m.rdma_failed |= error != 0;
                         m.raise(&Fsm::on_rdma_opened, error ? make_error(error, "") : Status(),
                                 variant == 5);
                       }
                     }});
  }
  for (const bool yes : {false, true}) {
    steps.push_back({"shm opened", [=](SocketModel& m) {
                       if ((m.pending & Fsm::kOpenShm) != 0) {
                         m.pending &= ~Fsm::kOpenShm;
                         m.raise(&Fsm::on_shm_opened, yes);
                       }
                     }});
    for (const int looks : {1, 14}) {
      steps.push_back({"looks", [=](SocketModel& m) {
                         m.peer_is_local = yes;
                         m.is.worth = kMuchTraffic;
                         for (int look = 0; look < looks && !m.is.closed; ++look, m.is.now += 1h) {
                           m.raise(&Fsm::on_look_due);
                         }
                       }});
    }
  }
  steps.push_back({"request timer", [](SocketModel& m) {
                     const bool is_set =
                         m.policy.strict ? m.fsm.role() == Role::kServer : m.is.peer_needs_link;
                     if (is_set && !m.linked) {
                       m.raise(&Fsm::on_request_timeout, m.fsm.links());
                     }
                   }});
  for (const int variant : {0, 1, 2}) {
    steps.push_back({"set-up timer", [=](SocketModel& m) {
                       m.rdma_failed |= variant == 0;
                       m.raise(&Fsm::on_set_up_due, variant > 0, variant == 2);
                     }});
  }
}

void add_transport_steps(std::vector<FsmStep>& steps) {
  steps.push_back({"path found", [](SocketModel& m) { m.raise(&Fsm::on_path_found); }});
  for (const ibwsd_reason reason : {IBWSD_REASON_NO_ROUTE, IBWSD_REASON_SHARED,
                                    IBWSD_REASON_PEER_REFUSED, IBWSD_REASON_TURNED_OFF}) {
    for (const int variant : {0, 1, 2}) {
      steps.push_back(
          {"set-up failed", [=](SocketModel& m) {
             if (!m.linked) {
               m.connecting &= variant == 0;
               m.rdma_failed |= variant != 0;
               m.raise(&Fsm::on_setup_failed, SetupFailed{reason, "", variant == 0}, variant == 1);
             }
           }});
    }
  }
  steps.push_back({"the peer is turned off", [](SocketModel& m) {
                     if (!m.linked) {
                       m.connecting = false;
                       m.raise(&Fsm::on_setup_failed,
                               SetupFailed{.reason = IBWSD_REASON_PEER_REFUSED,
                                           .peer_reason = IBWSD_REASON_TURNED_OFF},
                               false);
                     }
                   }});
  steps.push_back({"set-up resumes", [](SocketModel& m) { m.raise(&Fsm::on_setup_resumes); }});
  steps.push_back({"obstacle", [](SocketModel& m) {
                     if (m.is.stream == StreamUse::kNone && m.fsm.state() != FsmState::kIdle) {
                       m.raise(&Fsm::on_obstacle, IBWSD_REASON_UNSEEN_IO);
                     }
                   }});
  steps.push_back({"link up", [](SocketModel& m) {
                     const FsmState state = m.fsm.state();
                     if (m.asked && state != FsmState::kIdle && state != FsmState::kKernel &&
                         !m.is.closed && !m.is.shut && m.is.stream != StreamUse::kHadLink) {
                       m.is.stream = StreamUse::kHadLink;
                       m.linked = true;
                       m.connecting = false;
                       m.raise(&Fsm::on_link_up);
                     }
                   }});
  steps.push_back({"the peer proves to be strict", [](SocketModel& m) {
                     m.is.peer_needs_link |= m.fsm.state() == FsmState::kActive && !m.is.closed &&
                                             !m.is.shut && !m.fsm.barred(IBWSD_REASON_NONE) &&
                                             !m.fsm.is_off();
                   }});
  for (const ibwsd_reason reason :
       {IBWSD_REASON_LINK_FAILED, IBWSD_REASON_PROOF_FAILED, IBWSD_REASON_PEER_LEFT}) {
    steps.push_back({"link closed", [=](SocketModel& m) {
                       if (std::exchange(m.linked, false)) {
                         m.raise(&Fsm::on_link_closed,
                                 LinkClosed{reason, "", reason == IBWSD_REASON_LINK_FAILED},
                                 reason == IBWSD_REASON_PEER_LEFT     ? IBWSD_LINK_SHM
                                 : reason == IBWSD_REASON_LINK_FAILED ? IBWSD_LINK_RDMA
                                                                      : IBWSD_LINK_KERNEL);
                       }
                     }});
  }
  steps.push_back({"stream back", [](SocketModel& m) {
                     const bool was_renewed = m.is.stream != StreamUse::kNone && !m.policy.strict &&
                                              !m.is.peer_needs_link;
                     if (!m.linked && !m.failed && !m.is.closed &&
                         (m.is.stream == StreamUse::kHadLink || m.is.shut || was_renewed)) {
                       m.raise(&Fsm::on_stream_back);
                     }
                   }});
  steps.push_back({"stream back, but for a sign", [](SocketModel& m) {
                     if (!m.linked && !m.failed && !m.is.closed && !m.is.shut &&
                         m.is.stream == StreamUse::kHadLink) {
                       m.is.awaits_sign = true;
                       m.raise(&Fsm::on_stream_back);
                       m.is.awaits_sign = false;
                     }
                   }});
}

void add_process_steps(std::vector<FsmStep>& steps) {
  steps.push_back({"fork, in the parent", [](SocketModel& m) { m.is.shared = true; }});
  for (const bool spilled : {false, true}) {
    for (const bool in_child : {false, true}) {
      steps.push_back({"away and back", [=](SocketModel& m) {
                         if (!m.is.shared || m.is.closed || m.is.passthrough ||
                             (m.linked && !in_child)) {
                           return;
                         }
                         if (in_child) {
                           m.fsm.on_fork_in_child(false);
                           m.linked = m.advertised = m.connecting = false;
                           m.pending = 0;
                         } else if (m.is.stream != StreamUse::kNone) {
                           m.raise(&Fsm::on_yielded);
                         }
                         const bool had_no_link = m.is.stream == StreamUse::kHadNoLink;
                         const bool serves_peer = spilled && m.is.peer_needs_link;
                         m.drop_stream();
                         m.raise(&Fsm::on_acquired, spilled);
                         m.is.peer_needs_link = serves_peer;
                         if (spilled) {
                           m.is.stream = had_no_link ? StreamUse::kHadNoLink : StreamUse::kHadLink;
                           m.raise(&Fsm::on_stream_resumed);
                         }
                       }});
    }
  }
}

// One end of a busy connection on a host with no RDMA device, whose peer sets no link up.
class LongDiscovery : public testing::Test {
 protected:
  void start(Role role, bool ends_local) {
    model_.is.ends_local = ends_local;
    model_.is.worth = kMuchTraffic;
    model_.peer_is_local = role == Role::kClient;
    model_.raise(&Fsm::on_connected, Fsm::Start{role});
    model_.raise(&Fsm::on_rdma_opened, Status(make_error(ENODEV, "")), false);
  }
  void lose_link_as_server(bool ends_local) {
    start(Role::kServer, ends_local);
    model_.raise(&Fsm::on_link_up);
    model_.is.stream = StreamUse::kHadLink;
    model_.raise(&Fsm::on_link_closed, LinkClosed{IBWSD_REASON_PEER_LEFT}, IBWSD_LINK_SHM);
    model_.raise(&Fsm::on_stream_back);
    model_.raise(&Fsm::on_rdma_opened, Status(make_error(ENODEV, "")), false);
  }
  void look(int times, ibwsd_reason announced) {
    for (int look = 0; look < times; ++look) {
      model_.is.now += 1h;
      model_.raise(&Fsm::on_look_due);
      if (model_.fsm.seeks_refusal(model_.peer_is_local, model_.is.ends_local)) {
        model_.raise(&Fsm::on_refusal_sought, announced);
      }
    }
  }

  SocketModel model_{FallbackPolicy{}};
};

TEST_F(LongDiscovery, EndsWithTheServersReasonAndNotTheLackOfADevice) {
  start(Role::kClient, false);
  look(5, IBWSD_REASON_UNSEEN_IO);
  look(20, IBWSD_REASON_NONE);
  EXPECT_EQ(model_.fsm.state(), FsmState::kKernel);
  EXPECT_EQ(model_.fsm.reason(), IBWSD_REASON_PEER_REFUSED);
  EXPECT_EQ(model_.fsm.peer_reason(), IBWSD_REASON_UNSEEN_IO);
}

TEST_F(LongDiscovery, OutlastsAPeerThatIsTurnedOff) {
  for (const Role role : {Role::kClient, Role::kServer}) {
    model_ = SocketModel(FallbackPolicy{});
    start(role, true);
    look(100, IBWSD_REASON_TURNED_OFF);
    EXPECT_EQ(model_.fsm.peer_reason(), IBWSD_REASON_TURNED_OFF);
    look(5, IBWSD_REASON_NONE);
    EXPECT_TRUE(model_.fsm.is_discovering());
    look(20, IBWSD_REASON_NONE);
    EXPECT_EQ(model_.fsm.state(), FsmState::kKernel);
  }
}

TEST_F(LongDiscovery, GoesOnForAPeerInAnotherNamespaceThatHasHadALink) {
  lose_link_as_server(false);
  look(100, IBWSD_REASON_NONE);
  EXPECT_TRUE(model_.fsm.is_discovering());
}

TEST_F(LongDiscovery, LooksAgainForAClientThatWasIdleWhileTheTimerLooked) {
  lose_link_as_server(true);
  look(20, IBWSD_REASON_NONE);
  EXPECT_TRUE(model_.fsm.is_discovering());
  look(20, IBWSD_REASON_NONE);
  EXPECT_EQ(model_.fsm.state(), FsmState::kKernel);
}

TEST(StrictServer, GoesOnRenewingItsRedirectWhileItsThreadIsBlocked) {
  SocketModel model(FallbackPolicy{.strict = true, .shm = false});
  model.raise(&Fsm::on_connected, Fsm::Start{Role::kServer});
  for (int renewal = 0; renewal < 10; ++renewal) {
    model.raise(&Fsm::on_rdma_opened, Status(), false);
    EXPECT_LE(model.fsm.next_step(), model.is.now + 2 * kFirstRedirectPeriod);
  }
}

TEST(StrictEnd, FailsForAFaultUnlessThePeersOwnerHasChanged) {
  const auto after_fault = [](bool peer_is_shared) {
    SocketModel model(FallbackPolicy{.strict = true});
    model.raise(&Fsm::on_connected, Fsm::Start{Role::kClient});
    model.raise(&Fsm::on_link_up);
    model.is.stream = StreamUse::kHadLink;
    model.is.peer_is_shared = peer_is_shared;
    model.raise(&Fsm::on_link_closed, LinkClosed{IBWSD_REASON_LINK_FAILED, "", true},
                IBWSD_LINK_RDMA);
    return model;
  };
  EXPECT_TRUE(after_fault(false).failed);
  for (const bool peers_owner_lives : {false, true}) {
    SocketModel model = after_fault(true);
    model.is.peers_owner_lives = peers_owner_lives;
    model.raise(&Fsm::on_stream_back);
    EXPECT_EQ(model.failed, peers_owner_lives);
  }
  SocketModel silent = after_fault(true);
  silent.raise(&Fsm::on_request_timeout, silent.fsm.links());
  EXPECT_TRUE(silent.failed);
  EXPECT_EQ(silent.fsm.reason(), IBWSD_REASON_LINK_FAILED);
}

TEST(KnownPeer, IsSetUpAtTheFirstCallUnlessSomethingHoldsItBack) {
  const auto is_due = [](Duration offload_after, const Fsm::Start& start) {
    SocketModel model(FallbackPolicy{.offload_after = offload_after});
    model.raise(&Fsm::on_connected, start);
    return model.fsm.use_is_due(model.is.now, 0);
  };
  for (const Role role : {Role::kClient, Role::kServer}) {
    EXPECT_TRUE(is_due(2ms, {.role = role, .peer_is_known = true}));
    EXPECT_FALSE(is_due(2ms, {.role = role}));
    EXPECT_FALSE(is_due(1s, {.role = role, .peer_is_known = true}));
    EXPECT_FALSE(is_due(2ms, {.role = role, .threshold = 64, .peer_is_known = true}));
  }
}

TEST(UnusedLinks, AreAskedForEverMoreRarelyUntilOneCarriesTheStream) {
  SocketModel model(FallbackPolicy{.offload_after = 2ms});
  model.raise(&Fsm::on_connected, Fsm::Start{Role::kClient});
  const auto pause_after_link = [&](ibwsd_link carrier) {
    model.raise(&Fsm::on_link_up);
    model.is.stream = StreamUse::kHadLink;
    model.raise(&Fsm::on_link_closed, LinkClosed{IBWSD_REASON_PEER_LEFT}, carrier);
    model.raise(&Fsm::on_stream_back);
    return model.fsm.next_step() - model.is.now;
  };
  for (const auto expected : {2ms, 2ms, 4ms, 8ms}) {
    EXPECT_EQ(pause_after_link(IBWSD_LINK_KERNEL), expected);
  }
  for (int link = 0; link < 100; ++link) {
    pause_after_link(IBWSD_LINK_KERNEL);
  }
  EXPECT_EQ(pause_after_link(IBWSD_LINK_KERNEL), 4096ms);
  EXPECT_EQ(pause_after_link(IBWSD_LINK_RDMA), 2ms);
}

TEST(Redirects, AreRenewedAsSoonByANewOwnerAsByTheFirst) {
  SocketModel model(FallbackPolicy{.shm = false, .offload_after = 2ms});
  model.is.ends_known = true;
  model.raise(&Fsm::on_connected, Fsm::Start{Role::kServer});
  const auto renews_within = [&](Duration pause) {
    model.raise(&Fsm::on_rdma_opened, Status(), false);
    return model.fsm.use_is_due(model.is.now + pause, 0);
  };
  EXPECT_TRUE(renews_within(kFirstRedirectPeriod));
  for (int renewal = 0; renewal < 5; ++renewal) {
    EXPECT_FALSE(renews_within(kFirstRedirectPeriod));
  }
  model.raise(&Fsm::on_acquired, false);
  EXPECT_TRUE(renews_within(kFirstRedirectPeriod));
}

class OffloadOrders : public testing::TestWithParam<std::tuple<bool, bool, bool>> {};

TEST_P(OffloadOrders, KeepEveryInvariant) {
  const auto [strict, shm, at_once] = GetParam();
  std::vector<FsmStep> steps;
  for (const auto add : {add_program_steps, add_answers, add_transport_steps, add_process_steps}) {
    add(steps);
  }
  const SocketModel first({.strict = strict, .shm = shm, .offload_after = at_once ? 0ms : 2ms});
  std::deque<std::pair<SocketModel, std::string>> unexplored{{first, ""}};
  std::set known{first.key()};
  std::set<FsmState> states;
  for (; !unexplored.empty() && known.size() < kMostStates; unexplored.pop_front()) {
    const auto& [from, history] = unexplored.front();
    for (const FsmStep& step : steps) {
      SocketModel next = from;
      next.is.now += 1h;
      next.is.ends_known = true;
      next.scarce = next.restarts = false;
      step.take(next);
      next.check();
      if (next.fault != nullptr) {
        FAIL() << next.fault << ", after" << history << " [" << step.name << "]";
      }
      if (known.insert(next.key()).second) {
        states.insert(next.fsm.state());
        unexplored.emplace_back(next, history + " [" + step.name + "]");
      }
    }
  }
  // Only discovery needs shared memory.
  EXPECT_TRUE(!unexplored.empty() || states.size() == (shm ? 8 : 7)) << states.size();
}

INSTANTIATE_TEST_SUITE_P(EachPolicy, OffloadOrders,
                         testing::Combine(testing::Bool(), testing::Bool(), testing::Bool()));

}  // namespace
}  // namespace ibwsd
