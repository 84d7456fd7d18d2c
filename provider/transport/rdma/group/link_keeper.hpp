#pragma once

#include "provider/transport/rdma/group/group_finder.hpp"
#include "provider/transport/rdma/group/group_member.hpp"

namespace ibwsd {

// Decides when one connection joins a link group. It lives from the first request for a link until
// none can come any more. Service thread only.
class LinkKeeper final : GroupFinder::Owner, GroupMember::Owner {
 public:
  LinkKeeper(GroupTable& table, LinkRequest request, const GroupKey& key)
      : table_(table), request_(std::move(request)), key_(key) {}

  // The group that a client asks for first.
  const GroupKey& key() const { return key_; }
  // Null unless it has a link, or has asked a group for one.
  GroupMember* member() const { return member_.get(); }

  // ---- The socket's calls; see Transport.
  // The client wants a link, now or when the hold-down is over.
  void connect(const LinkRequest& request);
  void cancel();

  // ---- For a server. Each gives the answer to a request that it does not take.
  std::optional<Rejection> check_request(uint8_t tos);
  std::optional<Rejection> accept(std::shared_ptr<LinkGroup> group, StreamId stream);

  void on_rail_up();

 private:
  // What a client's next set-up waits for, other than a hold-down.
  enum class Pending : uint8_t {
    kNothing,
    kLinkEnd,  // The socket has abandoned its link, and has asked for the next.
    kRequest,  // The hold-down is over, and the program has yet to use the socket.
  };

  bool is_client() const { return request_.flow.role == Role::kClient; }
  RailPair hosts() const;
  void find_group_when_clear();
  void await_hold_down();
  void start_finding();
  void stop_finding();
  void expect_new_owner();
  void drop_member();
  uint8_t wanted_tos();
  std::optional<Rejection> check_class(uint8_t tos);
  Rejection rejection_for(ibwsd_reason obstacle);
  void retire_if_done(ibwsd_reason obstacle);
  void retire();

  void on_path_found() override { user_.handle(PathFound{}); }
  void on_group_found(std::shared_ptr<LinkGroup> group) override;
  void on_no_group(const Ending& ending) override;
  void on_refused(const Ending& ending) override;
  void on_link_closed(bool troubled) override;
  void on_group_entered() override;

  GroupTable& table_;
  const LinkRequest request_;
  const GroupKey key_;
  TransportUser& user_ = *request_.user;
  std::shared_ptr<GroupFinder> finder_;
  std::shared_ptr<GroupMember> member_;
  // A server keeps its last group too, so that the client can ask at that group's rails.
  GroupFinder::History history_;
  HoldDown::Ticket hold_down_;
  bool is_awaited_ = false;  // See LinkRequest.
  Pending pending_ = Pending::kNothing;
  std::optional<Deadline> troubled_at_;
};

}  // namespace ibwsd
