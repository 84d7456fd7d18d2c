#include "tests/sim/harness.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>

namespace ibwsd::sim {

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(std::string(what) + ": " + std::strerror(errno));
}

std::string control(const std::string& arguments) {
  FILE* output = popen(("exec " IBWSD_SIM_PROGRAM " " + arguments).c_str(), "r");
  require(output != nullptr, "popen");
  std::string text;
  for (int letter = 0; (letter = std::fgetc(output)) != EOF;) text += static_cast<char>(letter);
  require(pclose(output) == 0, "ibwsd-sim");
  return text;
}

uint64_t status_number(const std::string& name, const std::string& section) {
  const std::string status = control("status");
  const std::string key = '"' + name + "\": ";
  return std::stoull(status.substr(status.find(key, status.find(section))).substr(key.size()));
}

bool has_profile(const std::string& name) {
  static const std::string status = control("status");
  return status.find('"' + name + '"') != std::string::npos;
}

bool is_readable(int fd) {
  pollfd wanted{fd, POLLIN, 0};
  return poll(&wanted, 1, 0) == 1;
}

void await_readable(int fd) {
  // Only a hang takes this long.
  constexpr int kPatienceMs = 60'000;
  pollfd wanted{fd, POLLIN, 0};
  require(poll(&wanted, 1, kPatienceMs) == 1, "nothing came");
}

Child::Child(const std::function<void(Child&)>& body) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0, "socketpair");
  std::fflush(nullptr);
  pid_ = fork();
  require(pid_ >= 0, "fork");
  socket_.reset(ends[pid_ == 0 ? 0 : 1]);
  close(ends[pid_ == 0 ? 1 : 0]);
  if (pid_ != 0) return;
  EXPECT_NO_THROW(body(*this));
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

Child::~Child() {
  if (pid_ > 0) kill();
}

void Child::tell(uint64_t value) const {
  require(send(socket_.get(), &value, sizeof value, MSG_NOSIGNAL) == sizeof value, "tell");
}

uint64_t Child::hear() const {
  uint64_t value = 0;
  await_readable(socket_.get());
  require(recv(socket_.get(), &value, sizeof value, 0) == sizeof value, "hear");
  return value;
}

void Child::stop() const {
  require(::kill(pid_, SIGSTOP) == 0 && waitpid(pid_, nullptr, WUNTRACED) == pid_, "stop");
}

void Child::resume() const {
  ::kill(pid_, SIGCONT);
}

void Child::kill() {
  ::kill(pid_, SIGKILL);
  wait();
}

int Child::wait() {
  int status = -1;
  waitpid(std::exchange(pid_, -1), &status, 0);
  return status;
}

Adapter::Adapter(const char* host, int rail) {
  setenv("IBWSD_SIM_HOST", host, 1);
  int count = 0;
  const Owned<ibv_device*, ibv_free_device_list> devices(ibv_get_device_list(&count));
  unsetenv("IBWSD_SIM_HOST");
  require(count > 0, "ibv_get_device_list");
  context.reset(ibv_open_device(devices.get()[count == 1 ? 0 : rail - 1]));
  require(context != nullptr, "ibv_open_device");
  pd.reset(ibv_alloc_pd(context.get()));
  port = static_cast<uint8_t>(count == 1 ? rail : 1);
  ibv_port_attr attributes{};
  require(ibv_query_port(context.get(), port, &attributes) == 0, "ibv_query_port");
  lid = attributes.lid;
  require(ibv_query_gid(context.get(), port, 0, &gid) == 0, "ibv_query_gid");
}

ibv_async_event Adapter::next_event() const {
  await_readable(context->async_fd);
  ibv_async_event event{};
  require(ibv_get_async_event(context.get(), &event) == 0, "ibv_get_async_event");
  ibv_ack_async_event(&event);
  return event;
}

ibv_ah_attr address_of(const Adapter& remote, uint8_t local_port) {
  return {.grh = {.dgid = remote.gid, .hop_limit = 1},
          .dlid = remote.lid,
          .is_global = static_cast<uint8_t>(remote.lid == 0),
          .port_num = local_port};
}

Owned<ibv_qp, ibv_destroy_qp> create_qp(ibv_pd* pd, ibv_cq* cq, const Shape& shape) {
  ibv_qp_init_attr wanted{.send_cq = cq,
                          .recv_cq = cq,
                          .srq = shape.srq,
                          .cap = {shape.sends, shape.receives, 2, 2, kInlineLimit},
                          .qp_type = IBV_QPT_RC};
  Owned<ibv_qp, ibv_destroy_qp> qp(ibv_create_qp(pd, &wanted));
  require(qp != nullptr, "ibv_create_qp");
  return qp;
}

void connect_qp(ibv_qp* qp, const ibv_ah_attr& path, uint32_t remote_qpn, const Shape& shape,
                ibv_qp_state last) {
  ibv_qp_attr attributes{.path_mtu = shape.mtu,
                         .dest_qp_num = remote_qpn,
                         .qp_access_flags = kAllAccess,
                         .ah_attr = path,
                         .max_rd_atomic = 1,
                         .max_dest_rd_atomic = 1,
                         .min_rnr_timer = 12,
                         .port_num = path.port_num,
                         .timeout = shape.timeout,
                         .retry_cnt = 2,
                         .rnr_retry = shape.rnr_retry};
  const auto step = [&](ibv_qp_state state, int mask) {
    attributes.qp_state = state;
    require(state > last || ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask) == 0, "modify");
  };
  step(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  step(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  step(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                        IBV_QP_MAX_QP_RD_ATOMIC);
}

End::End(const Adapter& owner, const Shape& wanted)
    : adapter(owner),
      shape(wanted),
      buffer(shape.buffer_bytes),
      mr(ibv_reg_mr(adapter.pd.get(), buffer.data(), buffer.size(), kAllAccess)),
      channel(ibv_create_comp_channel(adapter.context.get())),
      cq(ibv_create_cq(adapter.context.get(), shape.completions, nullptr, channel.get(), 0)) {
  require(mr && channel && cq, "End");
  fcntl(channel->fd, F_SETFL, O_NONBLOCK);
  qp = create_qp(adapter.pd.get(), cq.get(), shape);
}

void End::connect(const Adapter& remote, uint32_t remote_qpn, ibv_qp_state last) const {
  connect_qp(qp.get(), address_of(remote, adapter.port), remote_qpn, shape, last);
}

ibv_sge End::range(size_t offset, size_t length) const {
  return {reinterpret_cast<uintptr_t>(buffer.data()) + offset, static_cast<uint32_t>(length),
          mr->lkey};
}

ibv_qp_attr End::query() const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr initial{};
  require(ibv_query_qp(qp.get(), &attributes, IBV_QP_STATE, &initial) == 0, "ibv_query_qp");
  return attributes;
}

int End::modify(ibv_qp_attr attributes, int mask) const {
  return ibv_modify_qp(qp.get(), &attributes, mask);
}

int End::move_to(ibv_qp_state state) const {
  return modify({.qp_state = state}, IBV_QP_STATE);
}

int End::post_receive(std::vector<ibv_sge> buffers, uint64_t id) const {
  ibv_recv_wr request{id, nullptr, buffers.data(), static_cast<int>(buffers.size())};
  ibv_recv_wr* refused = nullptr;
  return shape.srq != nullptr ? ibv_post_srq_recv(shape.srq, &request, &refused)
                              : ibv_post_recv(qp.get(), &request, &refused);
}

int End::post(ibv_wr_opcode opcode, std::vector<ibv_sge> local, const ibv_sge& remote,
              unsigned flags, uint32_t id) const {
  ibv_send_wr request{id, nullptr, local.data(), static_cast<int>(local.size()), opcode, flags};
  request.imm_data = id;
  request.wr.rdma = {remote.addr, remote.lkey};
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(qp.get(), &request, &refused);
}

int End::ping(unsigned flags, uint32_t id) const {
  return post(IBV_WR_RDMA_WRITE_WITH_IMM, {}, {}, flags, id);
}

ibv_wc End::next_completion() const {
  ibv_wc completion{};
  for (bool armed = false;; armed = !armed) {
    const int count = ibv_poll_cq(cq.get(), 1, &completion);
    require(count >= 0, "ibv_poll_cq");
    if (count == 1) return completion;
    if (armed) {
      await_readable(channel->fd);
      take_event();
    } else {
      ibv_req_notify_cq(cq.get(), 0);
    }
  }
}

bool End::has_no_completion() const {
  ibv_wc completion{};
  return ibv_poll_cq(cq.get(), 1, &completion) == 0;
}

bool End::take_event() const {
  ibv_cq* source = nullptr;
  void* source_context = nullptr;
  if (ibv_get_cq_event(channel.get(), &source, &source_context) != 0) return false;
  ibv_ack_cq_events(source, 1);
  return true;
}

ibv_wc_status probe(const End& end) {
  require(end.post(IBV_WR_RDMA_WRITE, {}) == 0, "probe");
  return end.next_completion().status;
}

Link::Link(const Adapter& a, const Adapter& b, const Shape& shape) : near(a, shape), far(b, shape) {
  near.connect(b, far.qp->qp_num);
  far.connect(a, near.qp->qp_num);
}

void FabricTest::TearDown() {
  for (const std::string& cure : cures_) control(cure);
}

void FabricTest::inject(const std::string& fault, const std::string& cure) {
  cures_.push_back(cure);
  control(fault);
}

void FabricTest::pull_cable(const std::string& host_and_port) {
  inject("port " + host_and_port + " down", "port " + host_and_port + " up");
}

}  // namespace ibwsd::sim
