#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Runs a sequence of jobs on worker threads, a bounded way ahead of one consumer, who gets the results in
/// the jobs' order. An exception is thrown where the consumer would have met it with no workers.
template <class Job, class Result>
class Prefetcher {
 public:
  /// Called by one thread at a time, and never again once it has thrown or returned nothing.
  using NextJob = std::function<std::optional<Job>()>;
  /// Called by several threads at once.
  using RunJob = std::function<Result(const Job&)>;

  /// At most `capacity` jobs wait for the consumer, finished or not. With no workers nothing runs ahead.
  /// Each worker calls `on_start` first.
  Prefetcher(
      int workers, std::size_t capacity, NextJob next_job, RunJob run_job,
      const std::function<void()>& on_start = [] {})
      : capacity_(capacity), next_job_(std::move(next_job)), run_job_(std::move(run_job)) {
    try {
      add_workers(workers, on_start);
    } catch (...) {
      stop();
      throw;
    }
  }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  /// Waits for the calls in progress, and starts no others.
  ~Prefetcher() { stop(); }

  /// Call it when no job waits.
  void add_workers(int workers, const std::function<void()>& on_start) {
    for (int i = 0; i < workers; ++i) {
      threads_.emplace_back([this, on_start] {
        on_start();
        work();
      });
    }
  }

  /// The oldest job, or null after the last. Valid until take() or drop().
  const Job* front() {
    std::unique_lock lock(mutex_);
    return await_slot(lock) ? &slots_.front()->job : nullptr;
  }

  /// Removes the oldest job, and gives its result.
  Result take() {
    std::unique_lock lock(mutex_);
    require<UsageError>(await_slot(lock), "Prefetcher: take() comes after the last job");
    const auto slot = slots_.front();
    if (threads_.empty()) fill(*slot, lock);
    progress_.wait(lock, [&] { return slot->result || slot->error; });
    pop();
    if (slot->error) std::rethrow_exception(std::exchange(slot->error, nullptr));
    return std::move(*slot->result);
  }

  /// Removes the oldest job, without waiting for it.
  void drop() {
    std::unique_lock lock(mutex_);
    if (await_slot(lock)) pop();
  }

 private:
  struct Slot {
    Job job;
    std::optional<Result> result{};
    std::exception_ptr error{};
  };

  bool await_slot(std::unique_lock<std::mutex>& lock) {
    if (threads_.empty() && slots_.empty() && !ended_) add_slot(lock);
    progress_.wait(lock, [&] { return !slots_.empty() || ended_; });
    if (slots_.empty() && end_error_) std::rethrow_exception(end_error_);
    return !slots_.empty();
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      room_.wait(lock, [&] { return ended_ || (!adding_ && slots_.size() < capacity_); });
      if (ended_) return;
      const auto slot = add_slot(lock);
      if (slot && !ended_) fill(*slot, lock);
    }
  }

  std::shared_ptr<Slot> add_slot(std::unique_lock<std::mutex>& lock) {
    adding_ = true;
    lock.unlock();
    std::shared_ptr<Slot> slot;
    std::exception_ptr error;
    try {
      if (auto job = next_job_()) slot = std::make_shared<Slot>(Slot{std::move(*job)});
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    adding_ = false;
    if (slot) {
      slots_.push_back(slot);
      if (slots_.size() < capacity_) room_.notify_one();
    } else {
      ended_ = true;
      end_error_ = std::move(error);
    }
    progress_.notify_one();
    return slot;
  }

  void fill(Slot& slot, std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    try {
      auto result = run_job_(slot.job);
      lock.lock();
      slot.result.emplace(std::move(result));
    } catch (...) {
      if (!lock.owns_lock()) lock.lock();
      slot.error = std::current_exception();
    }
    progress_.notify_one();
  }

  void pop() {
    slots_.pop_front();
    room_.notify_one();
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      ended_ = true;
    }
    room_.notify_all();
    for (auto& thread : threads_) thread.join();
  }

  std::size_t capacity_;
  NextJob next_job_;
  RunJob run_job_;

  std::mutex mutex_;
  std::condition_variable room_;      ///< Workers wait here.
  std::condition_variable progress_;  ///< The consumer waits here.
  std::deque<std::shared_ptr<Slot>> slots_;
  bool adding_ = false;
  bool ended_ = false;
  std::exception_ptr end_error_;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep::detail
