#include "provider/transport/rdma/verbs/doorbell.hpp"

#include <gtest/gtest.h>

#include <string>
#include <thread>

namespace ibwsd {
namespace {

// The adapter notes each request's bytes, and then lets the test act from within the post.
class Posting : public testing::Test {
 protected:
  void SetUp() override {
    context_.ops.post_send = [](ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** /*refused*/) {
      return static_cast<Posting*>(qp->qp_context)->take(first);
    };
  }

  int take(const ibv_send_wr* request) {
    for (; request != nullptr; request = request->next) {
      posted_ += *std::bit_cast<const char*>(uintptr_t{request->sg_list->addr});
    }
    posted_ += '|';
    if (const auto act = std::exchange(within_post_, nullptr)) {
      std::jthread{act};
    }
    return error_;
  }
  // Each request is the same one, as a caller's is on its stack.
  ibv_send_wr& request(char byte) {
    byte_ = byte;
    return request_;
  }

  ibv_context context_{};
  ibv_qp qp_{.context = &context_, .qp_context = this};
  char byte_ = 0;
  ibv_sge piece_{reinterpret_cast<uintptr_t>(&byte_), 1, 0};
  ibv_send_wr request_{
      .sg_list = &piece_, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE};
  std::string posted_;
  std::function<void()> within_post_;
  int error_ = 0;
  std::vector<int> failures_;
  Doorbell doorbell_{&qp_, nullptr, [this](int failure) { failures_.push_back(failure); }};
};

TEST_F(Posting, NoRequestPassesOneThatIsHeld) {
  EXPECT_EQ(doorbell_.post(request('a')), 0);
  doorbell_.hold(request('b'));
  EXPECT_EQ(doorbell_.post(request('c')), 0);
  EXPECT_EQ(posted_, "a|");
  doorbell_.ring();
  EXPECT_EQ(doorbell_.post(request('d')), 0);
  EXPECT_EQ(posted_, "a|bc|d|");
}

TEST_F(Posting, OtherSendersDoNotWaitForAThreadThatIsInAPost) {
  within_post_ = [this] {
    doorbell_.hold(request('b'));
    doorbell_.ring();
    EXPECT_EQ(doorbell_.post(request('c')), 0);
    EXPECT_EQ(posted_, "a|");
  };
  doorbell_.hold(request('a'));
  doorbell_.ring();
  EXPECT_EQ(posted_, "a|bc|");
}

TEST_F(Posting, NothingFollowsAFailedPost) {
  error_ = ENOMEM;
  doorbell_.hold(request('a'));
  doorbell_.ring();
  doorbell_.post(request('b'));
  doorbell_.ring();
  EXPECT_EQ(posted_, "a|");
  EXPECT_EQ(failures_, std::vector{ENOMEM});
}

TEST_F(Posting, ALateRingLeavesAClosedQueuePairAlone) {
  doorbell_.hold(request('a'));
  doorbell_.close();
  doorbell_.ring();
  EXPECT_EQ(posted_, "");
}

}  // namespace
}  // namespace ibwsd
