#pragma once

#include <lockstep/comm/board.hpp>

#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>

namespace lockstep::detail {

/// Ends a job whose ranks fail or stall, with one cause that all of them report. Its threads mostly sleep:
/// - the pulse posts this rank's whereabouts on the board and looks for a cause there;
/// - a lifeline waits for the connection to another rank to close, which tells a dead rank from a slow one;
/// - the guard keeps the time. It never touches the board, so a cut network cannot block it.
/// Once the cause is settled, collectives throw it. A process that does not wind up soon after is ended.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  using Milliseconds = std::chrono::milliseconds;

  Watchdog(Board board, const Membership& member, MeetingPoint point,
           std::shared_ptr<const Whereabouts> whereabouts, Milliseconds timeout)
      : board_(std::move(board)),
        member_(member),
        point_(std::move(point)),
        whereabouts_(std::move(whereabouts)),
        timeout_(timeout) {}

  /// Each rank watches the next, and also the one whose death would take the board with it.
  void start(const BackendPtr& gloo) {
    const auto self = shared_from_this();
    const int next = (member_.rank + 1) % member_.size;
    lifelines_.emplace_back([self, gloo, next] { self->hold_lifeline(*gloo, next); });
    if (point_.served_by_rank_0 && member_.rank != 0 && next != 0) {
      lifelines_.emplace_back([self, gloo] { self->hold_lifeline(*gloo, 0); });
    }
    pulse_ = std::thread([self] { self->pulse(); });
    guard_ = std::thread([self] { self->guard(); });
  }

  /// The backend is severed when the job fails.
  void protect(const BackendPtr& backend) {
    const std::lock_guard lock(mutex_);
    backends_.push_back(backend);
  }

  /// Times a collective that has just begun.
  void track(Lane lane, const WorkPtr& work) {
    const std::lock_guard lock(mutex_);
    forget_landed();
    flights_.push_back({work, lane, ++collectives_[static_cast<std::size_t>(lane)]});
  }

  /// Lets go of the tensors of finished collectives.
  void tidy() {
    const std::lock_guard lock(mutex_);
    forget_landed();
  }

  /// Reports this rank's failure. Returns the job's cause, which may be an earlier one.
  Cause report(const std::string& text) {
    std::unique_lock lock(mutex_);
    claim({.cause = {.rank = member_.rank, .text = text}});
    changed_.wait(lock, [&] { return cause_.has_value(); });
    return *cause_;
  }

  /// A broken connection is seldom the cause itself, so this gives the true one time to arrive.
  Cause explain(const std::string& backend_error) {
    std::unique_lock lock(mutex_);
    if (stopping_) return {.rank = member_.rank, .text = backend_error};
    changed_.wait_for(lock, patience, [&] { return cause_.has_value(); });
    lock.unlock();
    return report(fmt::format("a collective failed on rank {} {}: {}", member_.rank, here(), backend_error));
  }

  /// Once all ranks are through: what happens to the others no longer matters, nor does the board.
  void stop_watching() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
    changed_.wait_for(lock, patience, [&] { return pulse_ended_; });
  }

  /// Ends the threads. After a failure c10d may be stuck, so they and all that they hold are abandoned.
  void release(bool failed) {
    std::unique_lock lock(mutex_);
    stopping_ = released_ = true;
    changed_.notify_all();
    const bool abandon = failed || cause_ || !pulse_ended_;
    lock.unlock();
    const auto end = [&](std::thread& thread) { abandon ? thread.detach() : thread.join(); };
    if (abandon) {
      abandoned_ = shared_from_this();
    } else {
      sever(*backends_.front());
    }
    end(guard_);
    end(pulse_);
    for (auto& lifeline : lifelines_) end(lifeline);
    if (!abandon) backends_.clear();
  }

 private:
  static constexpr Milliseconds period{250};
  static constexpr Milliseconds patience{3000};  ///< For the board, and then for the process to wind up.

  struct Flight {
    WorkPtr work;
    Lane lane;
    std::int64_t number;
    Milliseconds age{0};
  };

  /// A cause to propose. `details` adds what only the board knows.
  struct Claim {
    Cause cause{};
    std::function<std::string()> details{};
  };

  std::string here() const { return describe_whereabouts(whereabouts_->place.load(), whereabouts_->step); }

  // The next six run under the lock.

  void forget_landed() {
    std::erase_if(flights_, [](const Flight& flight) { return flight.work->isCompleted(); });
  }

  /// The number of the lane's latest collective that has not landed, or 0.
  std::int64_t in_flight(Lane lane) const {
    const auto latest = std::find_if(flights_.rbegin(), flights_.rend(),
                                     [&](const Flight& flight) { return flight.lane == lane; });
    return latest == flights_.rend() ? 0 : latest->number;
  }

  void claim(Claim proposal) {
    if (!claim_) claim_ = std::move(proposal);
    changed_.notify_all();
  }

  /// The local launcher prints what is on the board itself, once for the whole job.
  void announce(const Cause& cause, bool on_board) {
    if (std::exchange(announced_, true) || (on_board && member_.launcher == Launcher::local)) return;
    print_failure(cause.text);
  }

  void settle(const Cause& cause) {
    announce(cause, false);
    if (!cause_) cause_ = cause;
    changed_.notify_all();
  }

  void settle_without_board() {
    const auto silence =
        point_.served_by_rank_0
            ? fmt::format("rank 0 has died, is frozen or cannot be reached; it was last seen {}",
                          rank_0_seen_)
            : fmt::format("the launcher at {}:{} has died or cannot be reached", point_.host, point_.port);
    if (!claim_) return settle({.rank = member_.rank, .text = silence});
    auto cause = claim_->cause;
    if (claim_->details) cause.text = cause.vanished ? silence : cause.text + silence;
    settle(cause);
  }

  void hold_lifeline(c10d::Backend& gloo, int peer) {
    await_silence(gloo, peer, std::chrono::years(100));
    const std::lock_guard lock(mutex_);
    if (stopping_ || announced_) return;
    const auto death = fmt::format("rank {} has died; it was last seen ", peer);
    if (peer == 0 && point_.served_by_rank_0) return settle({0, true, death + rank_0_seen_});
    claim({{peer, true, death}, [this, peer] { return board_.sighting(peer).whereabouts; }});
  }

  void pulse() {
    try {
      if (const auto cause = pulse_until_cause()) spread(*cause);
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex_);
      if (!stopping_) settle_without_board();
    }
    const std::lock_guard lock(mutex_);
    pulse_ended_ = true;
    changed_.notify_all();
  }

  std::optional<Cause> pulse_until_cause() {
    for (std::int64_t pulses = 1;; ++pulses) {
      std::unique_lock lock(mutex_);
      if (pulses > 1) changed_.wait_for(lock, period, [&] { return stopping_ || claim_ || cause_; });
      if (stopping_ || cause_) return std::nullopt;
      forget_landed();
      const bool updating = std::string_view(whereabouts_->place.load()) == update_place;
      const Sighting mine{pulses, collectives_, updating ? in_flight(Lane::step) : 0, here()};
      const bool in_group_call = in_flight(Lane::host) > 0;
      auto proposal = claim_;
      lock.unlock();

      board_.post(member_.rank, mine);
      if (auto cause = board_.cause()) return cause;
      if (!proposal && in_group_call) {
        if (auto deadlock = find_deadlock(board_, member_, mine))
          proposal = Claim{{member_.rank, false, *deadlock}};
      }
      if (proposal) {
        if (proposal->details) proposal->cause.text += proposal->details();
        board_.propose(proposal->cause);
        return board_.cause();
      }
      if (point_.served_by_rank_0) {
        auto seen = board_.sighting(0).whereabouts;
        lock.lock();
        rank_0_seen_ = std::move(seen);
      }
    }
  }

  /// The rank that serves the board stays until the others have read it.
  void spread(const Cause& cause) {
    std::unique_lock lock(mutex_);
    announce(cause, true);
    claim_ = Claim{cause};
    lock.unlock();
    board_.count_informed(1);
    if (point_.served_by_rank_0 && member_.rank == 0) {
      const int living = member_.size - (cause.vanished ? 1 : 0);
      for (int tries = 0; tries < 30 && board_.count_informed(0) < living; ++tries) {
        std::this_thread::sleep_for(period / 5);
      }
    }
    lock.lock();
    settle(cause);
  }

  /// Counts its own ticks instead of reading a clock, so a job that is suspended as a whole has not stalled.
  void guard() {
    const bool parent_launched =
        member_.launcher == Launcher::torchrun || member_.launcher == Launcher::open_mpi;
    std::unique_lock lock(mutex_);
    Milliseconds claim_age{0};
    while (!changed_.wait_for(lock, period, [&] { return released_ || cause_; })) {
      if (stopping_) continue;
      forget_landed();
      for (auto& flight : flights_) flight.age += period;
      if (!flights_.empty() && flights_.front().age > timeout_) claim_stall(flights_.front());
      if (parent_launched && ::getppid() != parent_) {
        claim({{member_.rank, false, fmt::format("the launcher of rank {} has died", member_.rank)}});
      }
      if (claim_) claim_age += period;
      if (claim_age > patience) settle_without_board();
    }
    if (released_) return;
    // On a thread of its own, since aborting NCCL can block.
    std::thread([self = shared_from_this(), backends = backends_] {
      for (const auto& backend : backends) sever(*backend);
    }).detach();
    if (!changed_.wait_for(lock, patience, [&] { return released_; })) std::_Exit(EXIT_FAILURE);
  }

  void claim_stall(const Flight& flight) {
    const auto text = fmt::format("rank {} timed out after {:g} s in a collective {}: ", member_.rank,
                                  std::chrono::duration<double>(timeout_).count(), here());
    claim({{member_.rank, false, text}, [this, lane = flight.lane, number = flight.number] {
             return list_missing_ranks(board_, member_, lane, number, 4 * period);
           }});
  }

  const Board board_;
  const Membership member_;
  const MeetingPoint point_;
  const std::shared_ptr<const Whereabouts> whereabouts_;
  const Milliseconds timeout_;
  const pid_t parent_ = ::getppid();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<BackendPtr> backends_;  ///< The first holds the lifelines.
  std::vector<Flight> flights_;
  std::array<std::int64_t, 3> collectives_{};
  std::string rank_0_seen_ = Sighting().whereabouts;
  std::optional<Claim> claim_;
  std::optional<Cause> cause_;
  bool announced_ = false, stopping_ = false, pulse_ended_ = false, released_ = false;

  std::thread pulse_, guard_;
  std::vector<std::thread> lifelines_;
  std::shared_ptr<Watchdog> abandoned_;
};

}  // namespace lockstep::detail
