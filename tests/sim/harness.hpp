#pragma once

#include <gtest/gtest.h>
#include <infiniband/verbs.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "provider/support/unique_fd.hpp"

// For tests that run inside `ibwsd-sim run`, and see the simulator only as a program would.
namespace ibwsd::sim {

template <auto Destroy>
struct Destroyer {
  void operator()(auto* object) const { Destroy(object); }
};
template <typename Object, auto Destroy>
using Owned = std::unique_ptr<Object, Destroyer<Destroy>>;

// A failure of a test's set-up throws, which GoogleTest reports.
void require(bool condition, const char* what);

// Runs ibwsd-sim with these arguments, and gives its output.
std::string control(const std::string& arguments);
// The first number in the status with this name, after `section` if there is one.
uint64_t status_number(const std::string& name, const std::string& section = "");
bool has_profile(const std::string& name);

bool is_readable(int fd);
void await_readable(int fd);

// A forked process. An exception, or a failed expectation, makes its exit status 1.
class Child {
 public:
  explicit Child(const std::function<void(Child&)>& body);
  Child(const Child&) = delete;
  ~Child();

  void tell(uint64_t value) const;
  uint64_t hear() const;
  void stop() const;
  void resume() const;
  void kill();
  int wait();

 private:
  pid_t pid_ = -1;
  UniqueFd socket_;
};

// One port of one host, opened.
struct Adapter {
  explicit Adapter(const char* host, int rail = 1);

  // Waits for the next one, and acknowledges it.
  ibv_async_event next_event() const;

  Owned<ibv_context, ibv_close_device> context;
  Owned<ibv_pd, ibv_dealloc_pd> pd;
  uint8_t port = 0;
  uint16_t lid = 0;
  ibv_gid gid{};
};

struct Shape {
  uint32_t sends = 16;
  uint32_t receives = 16;
  int completions = 64;
  size_t buffer_bytes = 4096;
  ibv_srq* srq = nullptr;
  // About a millisecond.
  uint8_t timeout = 8;
  uint8_t rnr_retry = 7;
  ibv_mtu mtu = IBV_MTU_1024;
};

// Longer than any test, so that only a migration or a flush can end a wait.
inline constexpr uint8_t kNeverTimesOut = 31;
inline constexpr uint32_t kInlineLimit = 64;
inline constexpr int kAllAccess =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

ibv_ah_attr address_of(const Adapter& remote, uint8_t local_port);
Owned<ibv_qp, ibv_destroy_qp> create_qp(ibv_pd* pd, ibv_cq* cq, const Shape& shape);
// Takes a QP from RESET as far as `last`.
void connect_qp(ibv_qp* qp, const ibv_ah_attr& path, uint32_t remote_qpn, const Shape& shape,
                ibv_qp_state last = IBV_QPS_RTS);

// A QP with its own CQ, completion channel and buffer.
struct End {
  explicit End(const Adapter& owner, const Shape& wanted = {});

  void connect(const Adapter& remote, uint32_t remote_qpn, ibv_qp_state last = IBV_QPS_RTS) const;
  ibv_sge range(size_t offset, size_t length) const;
  ibv_qp_attr query() const;

  // These give the verb's result.
  int modify(ibv_qp_attr attributes, int mask) const;
  int move_to(ibv_qp_state state) const;
  int post_receive(std::vector<ibv_sge> buffers = {}, uint64_t id = 0) const;
  int post(ibv_wr_opcode opcode, std::vector<ibv_sge> local, const ibv_sge& remote = {},
           unsigned flags = IBV_SEND_SIGNALED, uint32_t id = 0) const;
  // A zero-length write with immediate.
  int ping(unsigned flags = IBV_SEND_SIGNALED, uint32_t id = 0) const;

  // Sleeps on the completion channel until there is one.
  ibv_wc next_completion() const;
  bool has_no_completion() const;
  // Reads and acknowledges a completion event, if there is one.
  bool take_event() const;

  const Adapter& adapter;
  Shape shape;
  std::vector<uint8_t> buffer;
  Owned<ibv_mr, ibv_dereg_mr> mr;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> channel;
  Owned<ibv_cq, ibv_destroy_cq> cq;
  Owned<ibv_qp, ibv_destroy_qp> qp;
};

// The outcome of a write of no bytes.
ibv_wc_status probe(const End& end);

// Two ends connected to each other.
struct Link {
  Link(const Adapter& a, const Adapter& b, const Shape& shape = {});

  End near;
  End far;
};

// Undoes the test's faults.
class FabricTest : public testing::Test {
 protected:
  void TearDown() override;
  void inject(const std::string& fault, const std::string& cure);
  void pull_cable(const std::string& host_and_port);

 private:
  std::vector<std::string> cures_;
};

class TwoHosts : public FabricTest {
 protected:
  Adapter a_{"a"};
  Adapter b_{"b"};
};

}  // namespace ibwsd::sim
