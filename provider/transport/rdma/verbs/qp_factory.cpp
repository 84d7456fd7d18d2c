#include "provider/transport/rdma/verbs/qp_factory.hpp"

#include "provider/support/log.hpp"
#include "provider/transport/rdma/verbs/send_queue.hpp"

namespace ibwsd {
namespace {

enum class Posting { kClassic, kExtended };

struct QpForm {
  Posting posting;
  uint32_t inline_bytes;
  size_t pinned_kib;
};

// No call tells a device's inline limit, or what it pins, so the forms are tried in turn. Each
// fills the slots of the drivers that first accept it. The sizes follow from their sources, and
// include a page for the doorbell record.
static_assert(SendQueue::kDepth == 128 && ReceiveQueue::kDepth == 512);
constexpr std::array<QpForm, 5> kQpForms{{
    // mlx5, whose slots are larger unless it knows the operations.
    {Posting::kExtended, Doorbell::kMostInline, 44},
    {Posting::kClassic, 208, 76},  // mlx4, and mlx5 before it had the extended verbs.
    {Posting::kClassic, 101, 76},  // irdma.
    {Posting::kClassic, 96, 204},  // bnxt_re.
    {Posting::kClassic, LinkMessage::kMostBytes, 204},
}};

// Only mlx5 is known to gain by the extended verbs, so the others keep to their most used code.
bool may_gain_by_extended_verbs(const Device& device) {
  constexpr uint32_t kMellanox = 0x02c9;
  return device.limits().vendor_id == kMellanox && rdma.ibv_qp_to_qp_ex != nullptr;
}

// ibv_create_qp_ex would need libibverbs at link time.
ibv_qp* create_extended(ibv_pd* domain, ibv_qp_init_attr& wanted) {
  verbs_context* verbs = verbs_get_ctx_op(domain->context, create_qp_ex);
  if (verbs == nullptr) {
    return nullptr;
  }
  ibv_qp_init_attr_ex extended{.send_cq = wanted.send_cq,
                               .recv_cq = wanted.recv_cq,
                               .cap = wanted.cap,
                               .qp_type = wanted.qp_type,
                               .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                               .pd = domain,
                               .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE |
                                                 IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
                                                 IBV_QP_EX_WITH_RDMA_READ};
  ibv_qp* qp = verbs->create_qp_ex(domain->context, &extended);
  wanted.cap = extended.cap;
  return qp;
}

}  // namespace

Result<NewQp> make_qp(const Device& device, ibv_pd* domain, ibv_cq* completions) {
  int shortage = 0;
  for (const QpForm& form : kQpForms) {
    const bool extended = form.posting == Posting::kExtended;
    if (extended && !may_gain_by_extended_verbs(device)) {
      continue;
    }
    ibv_qp_init_attr wanted{.send_cq = completions,
                            .recv_cq = completions,
                            .cap = {.max_send_wr = SendQueue::kDepth,
                                    .max_recv_wr = ReceiveQueue::kDepth,
                                    .max_send_sge = 1,
                                    .max_recv_sge = 1,
                                    .max_inline_data = form.inline_bytes},
                            .qp_type = IBV_QPT_RC};
    errno = EINVAL;  // bnxt_re sets none when it refuses the sizes.
    NewQp made;
    made.qp.reset(extended ? create_extended(domain, wanted) : rdma.ibv_create_qp(domain, &wanted));
    if (made.qp) {
      made.extended = extended ? rdma.ibv_qp_to_qp_ex(made.qp.get()) : nullptr;
      made.inline_limit = wanted.cap.max_inline_data;
      made.pinned_bytes = form.pinned_kib << 10;
      return made;
    }
    shortage = errno == EINVAL || errno == EOPNOTSUPP ? shortage : errno;
  }
  if (shortage != 0) {
    return system_error("creating a queue pair", shortage);
  }
  return make_error(
      EOPNOTSUPP,
      concat(device.name(), " makes no RC queue pair for ", SendQueue::kDepth, " sends and ",
             ReceiveQueue::kDepth, " receives, with ", LinkMessage::kMostBytes, " bytes inline"));
}

}  // namespace ibwsd
