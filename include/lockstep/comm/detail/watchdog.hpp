#pragma once

#include <lockstep/comm/detail/activity.hpp>
#include <lockstep/comm/detail/c10d.hpp>
#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/fences.hpp>
#include <lockstep/comm/detail/job_store.hpp>
#include <lockstep/comm/detail/pending_collectives.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Ends a job whose ranks fail or stall, with one failure that all of them report. Its threads:
/// - the heartbeat thread publishes this rank's status in the store, and looks there for a failure, and at
///   the next rank's heartbeats;
/// - a disconnect thread waits for a peer's connection to close, which tells a dead rank from a slow one;
/// - the polling thread asks the backends which collectives have ended, or failed;
/// - the timer thread detects timeouts. It uses neither the store nor a backend, so nothing can block it.
/// Once the failure is known, collectives throw it. A process that does not exit soon after is ended, if it
/// may be.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  using Milliseconds = std::chrono::milliseconds;

  struct Options {
    Milliseconds timeout;
    Milliseconds start_timeout;
    Milliseconds main_first_timeout;
    Milliseconds silence_timeout;
    bool may_exit;  ///< If false, the watchdog neither ends the process nor prints.
  };

  Watchdog(JobStore store, Membership member, Endpoint endpoint, std::shared_ptr<const Activity> activity,
           const Options& options)
      : store_(std::move(store)),
        member_(std::move(member)),
        endpoint_(std::move(endpoint)),
        activity_(std::move(activity)),
        options_(options) {}

  /// Each rank watches the next, and also the one that serves the store.
  void start(const BackendPtr& gloo) {
    const auto self = shared_from_this();
    const int next = (member_.rank + 1) % member_.size;
    disconnect_threads_.emplace_back([self, gloo, next] { self->watch_for_disconnect(*gloo, next); });
    if (endpoint_.served_by_rank_0 && member_.rank != 0 && next != 0) {
      disconnect_threads_.emplace_back([self, gloo] { self->watch_for_disconnect(*gloo, 0); });
    }
    heartbeat_thread_ = std::thread([self] { self->send_heartbeats(); });
    polling_thread_ = std::thread([self] { self->poll_collectives(); });
    timer_thread_ = std::thread([self] { self->run_timer(); });
  }

  /// The backend is aborted when the job fails.
  void register_backend(const BackendPtr& backend) {
    const std::lock_guard lock(mutex_);
    backends_.push_back(backend);
  }

  /// The collectives under way, which the watchdog times.
  PendingCollectives& collectives() { return collectives_; }

  void throw_if_failed() {
    std::unique_lock lock(mutex_);
    if (backend_failed_) changed_.wait(lock, [&] { return failure_ || stopping_; });
    if (failure_) throw GroupError(failure_->text);
  }

  bool has_failed() {
    const std::lock_guard lock(mutex_);
    return failure_.has_value();
  }

  Fences& fences() { return fences_; }

  /// Reports this rank's failure. Returns the job's failure, which may be an earlier one.
  JobFailure report(const std::string& text) {
    std::unique_lock lock(mutex_);
    propose({.failure = {.rank = member_.rank, .text = text}});
    changed_.wait(lock, [&] { return failure_.has_value(); });
    return *failure_;
  }

  /// A broken connection is seldom the cause itself, so this gives the true one time to arrive.
  JobFailure explain(const std::string& backend_error) {
    std::unique_lock lock(mutex_);
    if (stopping_) return {.rank = member_.rank, .text = backend_error};
    changed_.wait_for(lock, grace_period, [&] { return failure_.has_value(); });
    lock.unlock();
    return report(fmt::format("a collective failed on rank {} {}: {}", member_.rank, here(), backend_error));
  }

  /// Call once all ranks have finished: their disconnecting is then no failure.
  void stop_watching() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
    changed_.wait_for(lock, grace_period, [&] { return heartbeats_ended_; });
  }

  /// Ends the threads. After a failure c10d may be stuck, so they and all that they hold are abandoned.
  void release(bool failed) {
    std::unique_lock lock(mutex_);
    stopping_ = released_ = true;
    changed_.notify_all();
    const bool abandon = failed || failure_ || !heartbeats_ended_;
    lock.unlock();
    const auto end = [&](std::thread& thread) { abandon ? thread.detach() : thread.join(); };
    if (abandon) {
      abandoned_ = shared_from_this();
    } else {
      abort_backend(*backends_.front());
    }
    end(timer_thread_);
    end(heartbeat_thread_);
    end(polling_thread_);
    for (auto& thread : disconnect_threads_) end(thread);
    if (!abandon) backends_.clear();
  }

 private:
  static constexpr Milliseconds period{250};
  static constexpr Milliseconds polling_period{50};
  /// How long the store has to answer, and then the process to exit.
  static constexpr Milliseconds grace_period{3000};

  /// The heartbeats that a rank may spend looking for the cause of a stall.
  static constexpr int beats_to_diagnose = 40;

  /// A failure that this rank has seen. `details` adds what must be read from the store, or gives nothing if
  /// another rank will.
  struct Proposal {
    JobFailure failure{};
    std::function<std::optional<std::string>()> details{};
  };

  std::string here() const { return describe_activity(activity_->label.load(), activity_->step); }

  // The next four run under the lock.

  void propose(Proposal proposal) {
    if (!proposal_) proposal_ = std::move(proposal);
    changed_.notify_all();
  }

  /// The local launcher prints what is in the store itself, once for the whole job.
  void announce(const JobFailure& failure, bool in_store) {
    if (std::exchange(announced_, true) || (in_store && member_.launcher == Launcher::local)) return;
    if (options_.may_exit) print_failure(failure.text);
  }

  void set_failure(const JobFailure& failure) {
    announce(failure, false);
    if (!failure_) failure_ = failure;
    changed_.notify_all();
  }

  void fail_without_store() {
    const auto unreachable =
        endpoint_.served_by_rank_0
            ? fmt::format("rank 0 has died, is frozen or cannot be reached; it was last seen {}",
                          rank_0_seen_)
            : fmt::format("the launcher at {}:{} has died or cannot be reached", endpoint_.host,
                          endpoint_.port);
    if (!proposal_) return set_failure({.rank = member_.rank, .text = unreachable});
    auto failure = proposal_->failure;
    if (proposal_->details) failure.text = failure.vanished ? unreachable : failure.text + unreachable;
    set_failure(failure);
  }

  void watch_for_disconnect(c10d::Backend& gloo, int peer) {
    wait_for_disconnect(gloo, peer, std::chrono::years(100));
    const std::lock_guard lock(mutex_);
    if (stopping_ || announced_) return;
    const auto death = fmt::format("rank {} has died; it was last seen ", peer);
    if (peer == 0 && endpoint_.served_by_rank_0) return set_failure({0, true, death + rank_0_seen_});
    propose({{peer, true, death}, [this, peer] { return store_.status(peer).activity; }});
  }

  void poll_collectives() {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, polling_period, [&] { return stopping_; })) {
      const bool has_failed = failure_.has_value();
      const auto backends = backends_;
      lock.unlock();
      fences_.poll();
      const auto error = has_failed ? std::nullopt : find_error(backends);
      lock.lock();
      if (!error) continue;
      backend_failed_ = true;
      lock.unlock();
      explain(*error);
      lock.lock();
    }
  }

  std::optional<std::string> find_error(const std::vector<BackendPtr>& backends) {
    auto error = collectives_.poll();
    for (const auto& backend : backends) error = error ? error : error_of(*backend);
    return error;
  }

  void send_heartbeats() {
    try {
      if (const auto failure = heartbeat_until_failure()) acknowledge(*failure);
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex_);
      if (!stopping_) fail_without_store();
    }
    const std::lock_guard lock(mutex_);
    heartbeats_ended_ = true;
    changed_.notify_all();
  }

  std::optional<JobFailure> heartbeat_until_failure() {
    int beats_waited = 0;
    for (std::int64_t heartbeats = 1;; ++heartbeats) {
      std::unique_lock lock(mutex_);
      store_silence_ = {};
      if (heartbeats > 1)
        changed_.wait_for(lock, period,
                          [&] { return stopping_ || (proposal_ && beats_waited == 0) || failure_; });
      if (stopping_ || failure_) return std::nullopt;
      const auto [begun, pending] = collectives_.snapshot();
      RankStatus mine{.heartbeats = heartbeats, .collectives = begun, .activity = here()};
      if (const std::string_view label = activity_->label.load();
          label == update_activity || label == vote_activity) {
        const auto channel =
            static_cast<std::size_t>(label == update_activity ? ChannelId::step : ChannelId::vote);
        mine.waits_for[channel] = pending[channel];
      }
      const bool in_group_call = pending[static_cast<std::size_t>(ChannelId::host)] > 0;
      auto proposal = proposal_;
      lock.unlock();

      store_.publish(member_.rank, mine);
      const auto asked_at = std::chrono::steady_clock::now();
      if (auto failure = store_.failure()) return failure;
      fences_.note_sound(asked_at);
      if (!proposal) proposal = find_silence();
      if (!proposal && in_group_call) {
        if (auto deadlock = find_deadlock(store_, member_, mine))
          proposal = Proposal{{member_.rank, false, *deadlock}};
      }
      if (proposal) {
        const auto details = proposal->details ? proposal->details() : "";
        if (!details && ++beats_waited < beats_to_diagnose) continue;
        proposal->failure.text += details.value_or("the rank that was to find out why has stopped too");
        store_.propose(proposal->failure);
        return store_.failure();
      }
      if (endpoint_.served_by_rank_0) {
        auto seen = store_.status(0).activity;
        lock.lock();
        rank_0_seen_ = std::move(seen);
      }
    }
  }

  /// Counts in this rank's own heartbeats, so a job that is suspended as a whole is not silent.
  std::optional<Proposal> find_silence() {
    const int next = (member_.rank + 1) % member_.size;
    const auto status = store_.status(next);
    if (std::exchange(next_heartbeats_, status.heartbeats) != status.heartbeats) next_silence_ = {};
    next_silence_ += period;
    if (next_silence_ <= options_.silence_timeout) return std::nullopt;
    return Proposal{{next, false,
                     fmt::format("rank {} has been silent for {:g} s, so it is frozen or its host or link is "
                                 "down; it was last seen {}",
                                 next, std::chrono::duration<double>(options_.silence_timeout).count(),
                                 status.activity)}};
  }

  /// The rank that serves the store stays until the others have read the failure.
  void acknowledge(const JobFailure& failure) {
    std::unique_lock lock(mutex_);
    announce(failure, true);
    proposal_ = Proposal{failure};
    store_silence_ = {};
    lock.unlock();
    store_.count_informed(1);
    if (endpoint_.served_by_rank_0 && member_.rank == 0) {
      const int living = member_.size - (failure.vanished ? 1 : 0);
      for (int tries = 0; tries < 30 && store_.count_informed(0) < living; ++tries) {
        std::this_thread::sleep_for(period / 5);
      }
    }
    lock.lock();
    set_failure(failure);
  }

  /// Counts its own ticks instead of reading a clock, so a job that is suspended as a whole has not stalled.
  void run_timer() {
    const bool parent_launched = member_.launcher == Launcher::torchrun || member_.launcher == Launcher::mpi;
    std::unique_lock lock(mutex_);
    Milliseconds proposal_age{0};
    while (!changed_.wait_for(lock, period, [&] { return released_ || failure_; })) {
      if (stopping_) continue;
      if (const auto oldest = collectives_.age_by(period)) propose_if_stalled(*oldest);
      if (parent_launched && ::getppid() != parent_) {
        propose({{member_.rank, false, fmt::format("the launcher of rank {} has died", member_.rank)}});
      }
      if (proposal_) proposal_age += period;
      store_silence_ += period;
      // A launcher on this host that is only suspended does no harm.
      const bool is_cut_off =
          store_silence_ > options_.silence_timeout && (endpoint_.served_by_rank_0 || !endpoint_.one_host);
      if (is_cut_off || std::min(proposal_age, store_silence_) > grace_period) fail_without_store();
    }
    if (!released_) wind_down(lock);
  }

  /// After the failure. A loop that can save gets the time to come to its next micro-batch, and then to save.
  void wind_down(std::unique_lock<std::mutex>& lock) {
    std::vector<BackendPtr> gloo, nccl;
    for (const auto& backend : backends_) (is_gloo(*backend) ? gloo : nccl).push_back(backend);
    start_aborts(gloo);
    if (!nccl.empty()) {
      lock.unlock();
      std::this_thread::sleep_for(Fences::abort_delay);
      lock.lock();
    }
    start_aborts(nccl);
    const auto patience = grace_period + 2 * activity_->step_time.load();
    for (Milliseconds idle{0}, delayed{0}; options_.may_exit; idle += period) {
      if (idle >= patience || delayed >= std::max<Milliseconds>(options_.timeout, std::chrono::minutes(10)))
        std::_Exit(EXIT_FAILURE);
      if (auto* notes = activity_->notes.load()) ++notes->beats;
      if (changed_.wait_for(lock, period, [&] { return released_; })) return;
      if (activity_->exit_delays == 0) continue;
      idle = {};
      delayed += period;
    }
  }

  void propose_if_stalled(const PendingCollectives::Entry& collective) {
    const bool starting = std::string_view(activity_->label.load()) == nccl_start_activity;
    // While the store answers, the rank that serves it is not frozen.
    const bool waits_for_turn = activity_->waits_for_turn && store_silence_ < options_.timeout;
    const auto limit = starting         ? options_.start_timeout
                       : waits_for_turn ? std::max(options_.timeout, options_.main_first_timeout)
                                        : options_.timeout;
    if (collective.age <= limit) return;
    const auto text = fmt::format(
        "rank {} timed out after {:g} s in a collective {}{}: ", member_.rank,
        std::chrono::duration<double>(limit).count(), here(),
        starting         ? " (name an interface in NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO shows what it tries)"
        : waits_for_turn ? " (waiting for its turn in main_first; see main_first_timeout)"
                         : "");
    propose({{member_.rank, false, text}, [this, channel = collective.channel, number = collective.number] {
               return list_missing_ranks(store_, member_, channel, number, 4 * period);
             }});
  }

  const JobStore store_;
  const Membership member_;
  const Endpoint endpoint_;
  const std::shared_ptr<const Activity> activity_;
  const Options options_;
  const pid_t parent_ = ::getppid();
  PendingCollectives collectives_;
  Fences fences_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<BackendPtr> backends_;  ///< The disconnect threads wait on the first.

  std::string rank_0_seen_ = RankStatus().activity;
  Milliseconds store_silence_{0};  ///< The time since the store's last answer.
  std::optional<Proposal> proposal_;
  std::optional<JobFailure> failure_;
  bool announced_ = false, stopping_ = false, heartbeats_ended_ = false, released_ = false;
  std::int64_t next_heartbeats_ = 0;
  Milliseconds next_silence_{0};  ///< The time since the next rank's last heartbeat.
  bool backend_failed_ = false;   ///< The failure is then about to be set.

  std::thread heartbeat_thread_, polling_thread_, timer_thread_;
  std::vector<std::thread> disconnect_threads_;
  std::shared_ptr<Watchdog> abandoned_;
};

}  // namespace lockstep::detail
