#include "provider/socket/kernel_trials.hpp"

#include <sys/resource.h>

#include "provider/socket/socket.hpp"
#include "provider/stats/table.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

constexpr Duration kSampleTime = std::chrono::milliseconds(200);

bool may_leave_link(Socket& socket) {
  const SocketLock lock(socket);
  const Stream* stream = socket.stream();
  return stream != nullptr && stream->offloaded() && stream->peer_may_use_anchor() &&
         !stream->shut();
}

}  // namespace

KernelTrials::KernelTrials(Services& services, EventLoop& loop)
    : services_(services), timer_(loop), policy_(FallbackPolicy::from(settings()).first_trial()) {
  take_usage();
}

// Any state may lead back to the first. The timer is set before anything changes, since that may
// fail, and nothing else would bring the links back.
void KernelTrials::transition(State to, Duration lasts, void (KernelTrials::*next)()) {
  IBWSD_ASSERT(to == State::kWatching || uint8_t(to) == uint8_t(state_) + 1);
  if (next == nullptr) {
    timer_.cancel();
  } else {
    timer_.set(lasts, [this, next] {
      try {
        (this->*next)();
      } catch (const std::bad_alloc&) {
        return_to_links();
      }
    });
  }
  state_ = to;
  last_ += to == State::kLeavingLinks ? 1 : 0;
  current_ = to >= State::kLeavingLinks ? last_ : 0;
}

TrialPolicy::Usage KernelTrials::take_usage() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const auto span = [](const timeval& time) {
    return to_duration({time.tv_sec, time.tv_usec * 1000});
  };
  const TrialPolicy::Usage now{Clock::now().time_since_epoch(),
                               span(usage.ru_utime) + span(usage.ru_stime),
                               usage.ru_nvcsw + usage.ru_nivcsw};
  const TrialPolicy::Usage before = std::exchange(used_so_far_, now);
  return {now.time - before.time, now.cpu_time - before.cpu_time, now.switches - before.switches};
}

KernelTrials::Gain KernelTrials::take_gain(Sample& sample, Duration time) {
  const std::shared_ptr<Socket> socket = sample.socket.lock();
  if (!socket) {
    return {};
  }
  const SocketLock lock(*socket);
  const SocketStats::Carried now = socket->stats.carried();
  const auto bytes = static_cast<int64_t>(now.bytes - std::exchange(sample.bytes, now.bytes));
  return {static_cast<double>(bytes) / std::chrono::duration<double>(time).count(),
          static_cast<int64_t>(now.messages - std::exchange(sample.messages, now.messages)),
          !socket->teardown.closed()};
}

void KernelTrials::on_period(size_t links) {
  if (state_ == State::kWatching && policy_.on_period(take_usage(), links)) {
    time_links();
  }
}

void KernelTrials::time_links() {
  samples_.clear();  // A lack of memory may have cut the last call short.
  for (const Services::Ref& socket : services_.intercepted()) {
    if (may_leave_link(*socket)) {
      take_gain(samples_.emplace_back(Sample{socket}), kSampleTime);
    }
  }
  take_usage();
  transition(State::kTimingLinks, kSampleTime, &KernelTrials::leave_links);
}

void KernelTrials::leave_links() {
  constexpr Duration kTimeToLeave = std::chrono::milliseconds(50);
  constexpr Duration kTimeForEachLink = std::chrono::microseconds(200);
  const TrialPolicy::Usage used = take_usage();
  int64_t messages = 0;
  for (Sample& sample : samples_) {
    const Gain gain = take_gain(sample, used.time);
    sample.rate_on_link = gain.bytes_per_second;
    messages += gain.messages;
  }
  if (!TrialPolicy::may_be_slower(messages, used.switches) || stats::is_turned_off()) {
    policy_.on_no_trial();
    return return_to_links();
  }
  transition(State::kLeavingLinks, kTimeToLeave + kTimeForEachLink * std::ssize(samples_),
             &KernelTrials::time_kernel);
  for (const Sample& sample : samples_) {
    if (const std::shared_ptr<Socket> socket = sample.socket.lock()) {
      const SocketUpdate update(*socket);
      socket->offload.join_trial(last_);
    }
  }
}

void KernelTrials::time_kernel() {
  for (Sample& sample : samples_) {
    take_gain(sample, kSampleTime);
  }
  take_usage();
  transition(State::kTimingKernel, kSampleTime, &KernelTrials::judge);
}

// A connection that has ended meanwhile counts on neither side.
void KernelTrials::judge() {
  const Duration time = take_usage().time;
  double on_links = 0;
  double on_kernel = 0;
  for (Sample& sample : samples_) {
    if (const Gain gain = take_gain(sample, time); gain.is_open) {
      on_links += sample.rate_on_link;
      on_kernel += gain.bytes_per_second;
    }
  }
  samples_ = {};
  const Duration stay = policy_.on_result(on_links, on_kernel);
  log(stay > Duration{} ? Level::kInfo : Level::kDebug, Part::kSocket, "the links carried ",
      static_cast<uint64_t>(on_links), " bytes a second, and the kernel ",
      static_cast<uint64_t>(on_kernel), "; staying on the kernel for ",
      stay / std::chrono::seconds(1), " s");
  stay > Duration{} ? transition(State::kStaying, stay, &KernelTrials::return_to_links)
                    : return_to_links();
}

// Each socket asks for a link again when it is next used.
void KernelTrials::return_to_links() {
  samples_ = {};
  take_usage();
  transition(State::kWatching, {}, nullptr);
}

}  // namespace ibwsd
