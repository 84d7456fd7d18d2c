#pragma once

#include <unordered_map>

#include "provider/support/local_socket.hpp"
#include "provider/transport/shm/shm_link.hpp"
#include "provider/transport/transport.hpp"
#include "provider/transport/wire.hpp"

namespace ibwsd {

// The shared-memory links to one other process. The server calls, sends the channel, and then
// offers one link after another. A subclass decides which connection an offer is for, and whether
// the peer may have it. Service thread only.
//
// The call's connection is the line. Each end has made its own socket of it, so the other cannot
// undo what stop_reading() does to that.
class ShmPeer : public std::enable_shared_from_this<ShmPeer> {
 public:
  struct Context {
    EventLoop& loop;
    ShmHub& hub;
    // It has had no link for a while, or has hung up and its last link has ended.
    std::function<void()> on_done;
  };

  explicit ShmPeer(Context context) : context_(std::move(context)) {}
  virtual ~ShmPeer() = default;

  // One of these two comes first.
  Status call(PrivateFd line);
  Status answer(PrivateFd line);
  bool connected() const { return line_watch_ != nullptr; }
  bool has_channel() const { return channel_ != nullptr; }
  // Around exec, for a peer that has a channel. The first takes what the line holds, and has it
  // drop what comes until the second.
  void stop_reading();
  void resume_reading();

 protected:
  using SendOffer = std::function<Status(const Token& challenge, const PrivateFd& file)>;
  using SendChannel = std::function<Status(const PrivateFd& file)>;

  // For a server, which has just called.
  virtual Status greet() { return {}; }
  // The next message on the line. A size of 0 hangs up.
  virtual FdMessage receive(std::span<std::byte> into) { return receive_with_fds(line(), into); }
  // `passed` has kMostPassed descriptors, some perhaps empty. False hangs up.
  virtual bool on_message(std::span<const std::byte> bytes, std::span<PrivateFd> passed) = 0;

  static Status require_no_obstacle(TransportUser& user);
  EventLoop& loop() const { return context_.loop; }
  int line() const { return line_ ? line_->get() : -1; }
  bool is_caller() const { return role_ == Role::kServer; }
  bool has_link(uint32_t id) const { return entries_.contains(id); }
  uint32_t next_link_id();
  // The first is for a server, and the second for a client, which must then raise LinkReady. Both
  // fail if `user` is null. The link keeps the claims until its proof is over.
  Status offer_link(uint32_t id, const std::shared_ptr<TransportUser>& user, const char* route,
                    const SendOffer& send_offer, Claims claims = {});
  Status take_link(uint32_t id, const std::shared_ptr<TransportUser>& user, const char* route,
                   const Token& challenge, const PrivateFd& file, Claims claims = {});
  // The first is for a server, and the second for its client. Until then the peer cannot wake this
  // process or pass it sockets.
  Status make_channel(const SendChannel& send_channel);
  Status open_channel(const PrivateFd& file);
  // False if there is no channel to say so on.
  bool decline(uint32_t id);
  // Starts the wait anew.
  void leave_if_idle();

 private:
  struct Entry {
    explicit Entry(EventLoop& loop) : proof_timer(loop) {}

    std::shared_ptr<TransportUser> user;
    std::unique_ptr<ShmLink> link;
    EventLoop::Timer proof_timer;
  };

  void read_line();
  bool take_message(FdMessage received, std::span<const std::byte> bytes);
  void hang_up();
  Status attach(uint32_t id, const PrivateFd& file, const std::shared_ptr<TransportUser>& user,
                const Secrets& secrets, const char* route, Claims claims);
  void end(uint32_t id);

  Context context_;
  std::shared_ptr<const PrivateFd> line_;  // The channel writes to it from any thread.
  std::unique_ptr<EventLoop::Watch> line_watch_;
  Role role_ = Role::kClient;
  std::shared_ptr<ShmChannel> channel_;
  std::unordered_map<uint32_t, Entry> entries_;
  uint32_t last_id_ = 0;
  EventLoop::Timer idle_timer_{context_.loop};
};

}  // namespace ibwsd
