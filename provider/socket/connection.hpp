#pragma once

#include <optional>
#include <vector>

#include "provider/runtime/progress.hpp"
#include "provider/runtime/waiter.hpp"
#include "provider/socket/autocork.hpp"
#include "provider/socket/liveness.hpp"
#include "provider/socket/offloader.hpp"
#include "provider/socket/owner_record.hpp"
#include "provider/socket/short_flow_filter.hpp"
#include "provider/stats/entry.hpp"
#include "provider/support/adaptive_choice.hpp"
#include "provider/support/cancellation.hpp"
#include "provider/support/settings.hpp"
#include "provider/transport/kernel/kernel_anchor.hpp"
#include "provider/transport/peer_link.hpp"

namespace ibwsd {

// How long the connecting side waits for the answer to one request.
inline constexpr Duration kRequestTimeout = std::chrono::seconds(2);
// A worker repeats its claim for a request after this long, and then ever more rarely.
inline constexpr Duration kFirstRedirectPeriod = std::chrono::milliseconds(200);

// Results of Connection::send and Connection::receive besides a count or an errno value.
inline constexpr IoResult kAskKernel = -1000;  // Nothing was done: the kernel has it for good.
inline constexpr IoResult kRestart = -1001;    // A signal came first; SA_RESTART applies.

enum class Direction { kSend, kReceive };

// One of the program's TCP sockets, and the blocking calls on it.
//
// A connection is *plain* while the kernel's socket alone behaves as the program expects, and
// *engaged* while a Stream stands between the two. Once it is plain with no prospect of offload it
// is *settled*, and the program's calls may go straight to the kernel.
//
// Lock order: the control lock, a completion queue's, a connection's, then whatever watches it.
class Connection final : public LinkUser, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Offloader& offloader, int fd, bool nonblocking)
      : anchor_(fd), offloader_(offloader), nonblocking_(nonblocking) {}

  bool intercepted() const { return intercepted_.load(std::memory_order_acquire); }
  bool settled() const { return settled_.load(std::memory_order_acquire); }

  // ---- The program's calls (connection_io.cpp).
  IoResult send(IoCursor& from, int flags);
  IoResult receive(IoCursor& into, int flags);
  // The common cases of those two with no flags, which never sleep and so need no hold on the
  // descriptor. They give 0 if the full call is needed.
  IoResult send_at_once(std::span<const std::byte> bytes);
  IoResult receive_at_once(std::span<std::byte> bytes);
  // Whether the bytes go to the kernel and need next to no attention: for good, or until the
  // connection has earned a link.
  bool passes_through() const { return settled() || (earning() && nonblocking()); }
  // For one that is not settled: runs a system call that does not block, and counts its bytes.
  // Empty if the full call is needed, as it is now and then to see whether a link has been earned.
  template <typename Call>
  [[gnu::always_inline]] std::optional<IoResult> pass_through(Direction direction, Call call) {
    constexpr uint64_t kMessagesPerLook = 16;
    const Guard guard(mutex_);
    if (!earning() || !nonblocking() || stream_ || share_ || parting_ ||
        (kernel_messages_ + 1) % kMessagesPerLook == 0) {
      return std::nullopt;
    }
    const ssize_t moved = call();
    count_on_kernel(direction == Direction::kSend ? anchor_sent_ : anchor_read_, moved);
    return moved >= 0 ? moved : -this_thread.error_number();
  }
  // Runs a write that only the kernel can do, such as sendfile, if the connection is plain and the
  // call would not block.
  std::optional<IoResult> send_by_kernel(const std::function<ssize_t()>& call);
  // For bytes that cannot be put back, such as those of a pipe. Waits for room as send() does, has
  // `fill` put up to a given count into `buffer`, and sends them all. `fill` must not wait.
  IoResult send_filled(std::span<std::byte> buffer, const std::function<IoResult(size_t)>& fill,
                       int flags);
  // Shows `take` the next bytes in `buffer`, and reads as many as it says it took. Never waits.
  IoResult offer(std::span<std::byte> buffer, const std::function<IoResult(size_t)>& take);
  // These are empty where the kernel has the answer.
  std::optional<uint32_t> events();
  // The same, but perhaps only those that are `wanted`, and the errors.
  std::optional<uint32_t> events(uint32_t wanted) {
    return (wanted & kWritable) == 0 && reader_waits_.load() ? 0 : events();
  }
  std::optional<int> shut_down(int how);
  std::optional<size_t> unread();
  std::optional<size_t> unsent();
  // What TCP_INQ adds to the result of a read. Empty if that option is off.
  std::optional<int> unread_to_report();
  void set_nonblocking(bool nonblocking) { nonblocking_ = nonblocking; }
  bool nonblocking() const { return nonblocking_; }

  // The watcher hears of `events`, and of engagement.
  void watch(Watcher& watcher, uint32_t events);
  void unwatch(Watcher& watcher);
  // For a thread that waits for nothing else. Null unless the connection is on shared memory.
  std::shared_ptr<ShmFutex> futex();
  // Runs `action(engaged)` while that cannot change.
  template <typename Action>
  auto with_interception(Action action) {
    const Guard guard(mutex_);
    return action(stream_ != nullptr);
  }

  // ---- Options (connection_options.cpp).
  // Empty where the kernel has the answer.
  std::optional<int> get_option(int level, int name);
  // Call the second when the kernel has accepted the option.
  void before_setting_option(int level, int name);
  void on_option_set(int level, int name);
  // SO_LINGER never passes through the kernel, which may have the library's. The second gives false
  // if this process has no hold on the socket.
  linger lingering();
  bool set_lingering(const linger& value);
  // A negative time-out means not to wait at all, but the kernel reports it as none.
  struct NegativeTimeouts {
    bool receive = false;
    bool send = false;
  };
  NegativeTimeouts negative_timeouts();
  void set_negative_timeouts(NegativeTimeouts negative);

  // ---- Its life (connection.cpp).
  // Call when the kernel's connect has succeeded or begun. Returns 0 or the errno for the program.
  int on_connect(const Endpoint& peer, bool in_progress);
  void on_listen();
  void on_accept(const Endpoint& peer, const std::shared_ptr<Listener>& listener);
  void use_descriptor(int fd);
  // The program's last descriptor is about to go while another thread is still in a call.
  void outlive_descriptor();
  // Call before the kernel's close.
  void close();
  // False if the socket is not connected.
  bool describe(ibwsd_info& info);

  // ---- Leaving the library's sight (connection_parting.cpp).
  enum class Use {
    kMeant,
    kPossible,  // Another program inherits the socket, perhaps by oversight.
    kByChild,   // The caller shares the memory but not the descriptors, so no relay can stand in.
  };
  // Puts a local connection in the place of each of the program's descriptors.
  using Replace = std::function<void(int substitute)>;
  // Settles the connection. Where the kernel's socket cannot take the stream over, a relay does.
  void return_to_kernel(Use use, const Replace& replace);
  // The program cleared close-on-exec, so inheriting the socket is no oversight.
  void mean_to_pass_on() { meant_to_pass_on_ = true; }
  // The program has disconnected the socket, and may connect it anew.
  void on_disconnect();
  // Before exit or exec: start_parting() on all, then finish_parting() on all.
  void start_parting(Farewell kind);
  void finish_parting(Deadline deadline);
  void cancel_parting();

  // ---- Other processes (connection_sharing.cpp).
  // Around fork. The lock is held from before to after.
  bool needs_share() const { return !share_ && !settled(); }
  // Takes one of `shares` if it needs one.
  void before_fork(std::vector<OwnerRecord>& shares);
  void after_fork_in_child();
  bool shared() const { return share_.has_value(); }
  // Makes this process the owner, as any use of the socket does.
  void claim();
  // Call when a watcher has begun or ceased to listen.
  void review_watchers();
  bool held_elsewhere();
  // The obstacle is only that the socket changes hands, and its next user may want a link.
  bool changing_hands(ibwsd_reason obstacle);
  void yield_if_wanted();

  // ---- For `ibwsd stat` (connection_report.cpp).
  // Takes what the navigator has described.
  void report_paths(ibwsd_info info);
  // In the child, once it may open descriptors.
  void report_after_fork();

  // ---- For the service thread (connection_links.cpp).
  Role role() const { return role_; }
  std::optional<Ends> ends();
  std::string label();
  // See make_ownership_fd().
  PrivateFd ownership_fd();
  // Whether a link may be attached now; if not, why.
  ibwsd_reason obstacle();
  void on_path_found();
  // Returns the obstacle, if there is one.
  ibwsd_reason attach(PeerLink& link, const Secrets& secrets, std::string route);
  void start_proof();
  // Set-up has failed, for now or for good.
  void postpone(ibwsd_reason reason, const std::string& detail);
  // False unless another process may be the socket's next user. Then set-up waits for a use here.
  bool wait_for_use_if_shared();
  void give_up(ibwsd_reason reason, const std::string& detail);
  // The link has stopped, and the stream waits for another, moves to one, or goes back to the
  // anchor. The first two give false if it can only do the last. That gives false if it was agreed
  // and no lack of anything made it necessary. `reason` counts unless the stream has a better one.
  bool lose_link();
  bool move_to(PeerLink& link, std::string route, uint32_t migrations);
  bool detach(ibwsd_reason reason, const std::string& detail, bool fault, uint32_t migrations);
  bool moving();
  void send_fallback_probe();
  // How long the stream may go without any way to its peer.
  Duration patience();
  void on_violation(const PeerLink& link, const char* what);
  void leave(ibwsd_reason reason);
  bool offloaded();
  std::optional<Duration> keepalive_period();
  void tick();
  void rest();
  void flush();
  // Ends a wait that would never see the bytes in the ring. True if one may yet begin.
  bool answer_unhooked_waits(const UnhookedWaits& waits);

  Mutex& mutex() override { return mutex_; }
  void after_link_events() override;
  bool serve_spinning_read(size_t size, ImmData imm) override;

 private:
  enum class Stage : uint8_t {
    kUnconnected,
    kYoung,     // The first use after `offload_at_` asks for a link, or claims the request for one.
    kAwaiting,  // Only the peer's step is missing: its request, or its call on this host.
    kAsking,    // From the start of set-up until the stream is plain again.
    kOver,      // No link will come.
  };
  // The state of one blocking call, across its waits.
  struct Blocking {
    uint32_t events;
    size_t low_water = 1;
    std::optional<Deadline> deadline;
    bool for_hold = false;
    bool anchor_failed = false;
    bool slept_long = false;
  };
  // No poll has this event, so it wakes only a thread in await().
  static constexpr uint32_t kAnyStep = 1U << 20;

  bool earning() const { return worth_to_earn_link_.load(std::memory_order_relaxed) > 0; }

  // All of these need the lock.
  bool is_anothers() const { return share_ && (!share_->mine() || taking_over_); }
  void make_mine(Lock& lock) {
    if (is_anothers()) [[unlikely]] {
      take_over(lock);
    }
  }
  void prepare_for_use(Lock& lock) {
    if (is_anothers() || stage_ == Stage::kYoung || seeks_neighbour()) [[unlikely]] {
      claim_and_ask(lock);
    }
  }
  // For a call that moves bytes. The result must go before the lock does.
  [[nodiscard]] OwnerRecord::Call prepare_for_transfer(Lock& lock) {
    prepare_for_use(lock);
    return share_ && !stream_ ? hold_plain_socket(lock) : nullptr;
  }
  void count_on_kernel(uint64_t& total, IoResult moved) {
    if (moved > 0) {
      total += moved;
      ++kernel_messages_;
    }
  }
  OwnerRecord::Call hold_plain_socket(Lock& lock);
  void claim_and_ask(Lock& lock);
  void on_link_earned();
  void ask_for_link(Lock& lock);
  bool link_must_wait();
  void ask_for_queue_pair();
  void await_request(bool holds_cm_listener);

  // The search for the peer on this host (connection_meeting.cpp).
  bool seeks_neighbour() const {
    return meeting_.is_open() &&
           (stage_ == Stage::kAwaiting || (stage_ == Stage::kYoung && role_ == Role::kServer));
  }
  void open_meeting(Deadline first_look);
  void seek_neighbour_if_due(Lock& lock, Deadline now);
  void look_again_unprompted();
  void end_meeting(ibwsd_reason reason);
  void withdraw();
  void rule_out_queue_pair(ibwsd_reason reason, const std::string& detail);

  // Time-outs and the anchor's probes (connection_options.cpp).
  std::optional<int> take_error();
  void keep_anchor_known(bool busy);
  void on_link_gone();
  void watch_window();
  void look_at_liveness_by(Deadline when);
  void look_at_liveness();

  // RDMA READ (connection_loans.cpp).
  bool is_large(size_t size, int flags) const;
  IoResult send_large(Lock& lock, IoCursor& from, int flags);
  size_t transfer(Lock& lock, const std::function<bool(Transfer&)>& begin,
                  void (Stream::*cut_short)());
  // False when the rest is to be copied.
  bool rndv_send(Lock& lock, IoCursor& from);
  void send_rndv_hint(size_t size);
  IoResult rndv_receive(Lock& lock, IoCursor& into);

  // For send_filled(), in connection_splice.cpp.
  IoResult room_to_fill();
  IoResult send_all(Lock& lock, OwnerRecord::Call& call, std::span<const std::byte> bytes,
                    int flags);

  // `lent` bytes of the call have gone already.
  IoResult send_in_pieces(Lock& lock, IoCursor& from, int flags, size_t lent);
  IoResult post_at_once(std::span<const std::byte> bytes);
  IoResult poll_and_receive(std::span<std::byte> bytes);
  [[gnu::always_inline]] inline IoResult receive_from_ring(std::span<std::byte> bytes);
  void make_recent();
  bool polls_after_send() const;
  [[gnu::noinline]] IoResult try_send(IoCursor& from, int flags);
  [[gnu::noinline]] IoResult try_receive(IoCursor& into, bool peek);
  IoResult block(Lock& lock, Blocking& blocking);
  template <typename Done>
  bool await(Lock& lock, Deadline deadline, Done done);
  void add_watcher(Watcher& watcher, uint32_t events);
  void remove_watcher(Watcher& watcher);
  void route_wakes();
  void notify(uint32_t events);

  bool reads_from_ring() const {
    return steady_ && simple_reads_ && stream_->receiver().on_ring() &&
           stream_->receiver().unread_in_ring() > 0;
  }
  bool expects_more() const {
    return !stream_->receiver().has_end() && !stream_->shut() && !stream_->holds_rts();
  }
  [[gnu::always_inline]] void follow_stream() {
    if (const uint32_t changes = stream_->take_changes()) {
      // Whoever is woken may read this without the lock.
      reader_waits_.store(false, std::memory_order_relaxed);
      notify(changes);
    }
    unread_hint_.store(stream_->receiver().unread_in_ring(), std::memory_order_relaxed);
    stats_.count(stream_->sender().written(), stream_->receiver().received());
    if (!steady_ || !stream_->offloaded() || (!resting_ && stream_->needs_rest()) ||
        (!ticking_ && (stream_->needs_tick() || stream_->waits_for_link()))) [[unlikely]] {
      follow_stream_closely();
    }
    reader_waits_.store(steady_ && stream_->receiver().unread_in_ring() == 0 && simple_reads_ &&
                            stream_->receiver().on_ring() && expects_more(),
                        std::memory_order_relaxed);
  }
  void follow_stream_closely();
  void on_anchor_ready();
  void on_stream_plain();
  void on_link_wanted_in_vain(ibwsd_reason reason, const std::string& detail);
  void log_fallback(const std::string& detail);
  ibwsd_reason find_obstacle();
  bool has_unhooked_wait();
  bool has_listening_watcher() const;
  bool intercept();
  bool watch_anchor();
  void stop_intercepting();
  void hold_for_link();
  void settle(ibwsd_reason reason);
  void bar(ibwsd_reason reason);
  void let_go_of_link(uint32_t migrations);
  void await_handover(Lock& lock, bool last);
  void leave_link_for_late_send(Lock& lock);
  void release_anchor();
  int64_t worth_on_kernel() const {
    return worth_of(kernel_messages_, anchor_sent_ + anchor_read_);
  }
  int64_t worth_on_links() const;
  bool find_ends();
  std::string label_locked();
  void hand_to_relay(const Replace& replace);
  bool left_to_other_holders(Lock& lock, const Replace& replace);

  void describe_links(ibwsd_info& info) const;
  // Call after any change of the links, the reason or the descriptor.
  void report();
  void report_closed(bool last_holder);

  bool barred() const {
    return bar_ != IBWSD_REASON_NONE || (share_ && share_->bar() != IBWSD_REASON_NONE);
  }
  bool say_if_waiting();
  // With IBWSD_NO_IPOIB the link is needed all the same.
  bool others_wait() const { return share_ && share_->others_wait() && !settings().strict; }
  void take_over(Lock& lock);
  void start_yielding();
  void finish_yielding();
  void spill();
  bool leave_holders();

  Mutex mutex_;
  std::atomic<bool> intercepted_ = false;
  std::atomic<bool> settled_ = false;
  bool ticking_ = false;
  bool resting_ = false;
  bool on_shared_memory_ = false;
  bool steady_ = false;  // Offloaded, and nothing but the program's I/O is going on.
  Stage stage_ = Stage::kUnconnected;
  std::atomic<size_t> unread_hint_ = 0;
  bool simple_reads_ = false;  // No time-out and no low-water mark.
  // A blocking read would have to wait for the link, and for nothing else.
  std::atomic<bool> reader_waits_ = false;
  std::unique_ptr<Stream> stream_;
  std::vector<std::pair<Watcher*, uint32_t>> watchers_;
  Autocork autocork_;
  // Pinning a buffer costs more than copying it on some adapters, and less on others.
  AdaptiveChoice lending_{1};
  std::optional<OwnerRecord> share_;
  stats::Entry stats_;
  bool inherited_ = false;  // By fork, and not used since.

  KernelAnchor anchor_;
  Offloader& offloader_;
  Services* services_ = nullptr;
  PeerLink* link_ = nullptr;
  std::unique_ptr<EventLoop::Watch> anchor_watch_;
  std::unique_ptr<Progress::Interest> interest_;
  std::shared_ptr<Listener> listener_;
  int claims_ = 0;

  Role role_ = Role::kClient;
  std::optional<Ends> ends_;
  Deadline connected_at_;
  Deadline offload_at_;
  std::atomic<int64_t> worth_to_earn_link_ = 0;  // See ShortFlowFilter.
  uint64_t kernel_messages_ = 0;
  uint64_t link_messages_ = 0;  // On the links that have ended.
  DiscoveryBackoff meeting_;
  std::optional<FlowKey> shown_at_;
  struct Refusal {
    ibwsd_reason reason;
    std::string detail;
  };
  std::optional<Refusal> no_queue_pair_;  // Why only the same-host link is left.
  // The bytes that the program moved through the anchor while it was plain, as the library saw.
  uint64_t anchor_sent_ = 0;
  uint64_t anchor_read_ = 0;
  ibwsd_reason reason_ = IBWSD_REASON_TOO_YOUNG;
  ibwsd_reason bar_ = IBWSD_REASON_NONE;
  std::string route_;     // Logged, and cleared, when the link carries both directions.
  bool carried_ = false;  // Both directions have left the anchor.
  ibwsd_counters counters_{};
  uint64_t shm_bytes_sent_ = 0;
  uint64_t shm_bytes_received_ = 0;
  uint32_t links_ = 0;
  int awaited_ = 0;
  bool path_awaited_ = false;  // With IBWSD_NO_IPOIB, connect has not finished until this is false.
  bool send_refused_ = false;
  bool was_watched_ = false;  // The program has waited for it through the library.
  bool closed_ = false;
  Mutex takeover_mutex_;  // Taken before `mutex_`.
  // The record names this process, but the counts or the stream are not here yet.
  std::atomic<bool> taking_over_ = false;
  bool holding_ = true;
  bool parting_ = false;  // The process is on its way out, and must engage nothing more.
  bool yielding_ = false;
  Deadline yield_by_;

  struct Options {
    std::optional<Duration> receive_timeout;
    std::optional<Duration> send_timeout;
    size_t low_water = 1;
  };
  const Options& options();
  std::optional<Options> options_;      // Read from the kernel when first needed.
  std::optional<bool> reports_unread_;  // TCP_INQ, likewise.
  NegativeTimeouts negative_timeouts_;
  Liveness liveness_;
  Deadline liveness_due_ = kNever;
  std::atomic<bool> nonblocking_;
  std::atomic<bool> meant_to_pass_on_ = false;
};

// Waits, uninterrupted by signals, for a state that the stream reaches by itself.
template <typename Done>
bool Connection::await(Lock& lock, Deadline deadline, Done done) {
  const NoCancellation no_cancellation;
  Waiter& waiter = Waiter::current();
  waiter.be_woken_by(nullptr);
  ++awaited_;
  steady_ = false;
  add_watcher(waiter, kAnyEvent);
  for (waiter.reset(); !done() && Clock::now() < deadline; waiter.reset()) {
    lock.unlock();
    // Some of these states are reached without an event: the kernel's acknowledgement of a byte.
    const Deadline next_look = std::min(deadline, Clock::now() + Stream::kTick);
    waiter.wait({}, {.deadline = next_look, .on_links = true, .interruptible = false});
    lock.lock();
  }
  remove_watcher(waiter);
  --awaited_;
  return done();
}

}  // namespace ibwsd
