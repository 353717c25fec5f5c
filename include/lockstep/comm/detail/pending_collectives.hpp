#pragma once

#include <lockstep/comm/detail/c10d.hpp>
#include <lockstep/comm/detail/job_store.hpp>
#include <lockstep/model/detail/device.hpp>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A rank's collectives, from just before their call until they are known to have ended. Any thread may use
/// it.
class PendingCollectives {
 public:
  struct Entry {
    ChannelId channel;
    std::int64_t number;
    WorkPtr work{};  ///< None while the call lasts. NCCL connects within it.
    bool is_nccl = false;
    std::chrono::milliseconds age{0};
  };

  struct Snapshot {
    ChannelNumbers begun{};
    ChannelNumbers latest_pending{};  ///< 0 for none.
  };

  /// Returns its number on the channel.
  std::int64_t begin(ChannelId channel) {
    const std::scoped_lock lock(mutex_);
    return entries_.emplace_back(Entry{channel, ++begun_[static_cast<std::size_t>(channel)]}).number;
  }

  void attach(ChannelId channel, std::int64_t number, const WorkPtr& work, bool is_nccl) {
    const std::scoped_lock lock(mutex_);
    for (auto& entry : entries_) {
      if (entry.channel == channel && entry.number == number)
        entry = {channel, number, work, is_nccl, entry.age};
    }
  }

  /// A channel's collectives end in order, so this drops the earlier ones too.
  void end(ChannelId channel, std::int64_t number) {
    std::vector<Entry> before;  // Works are destroyed outside the lock.
    const std::scoped_lock lock(mutex_);
    before = entries_;
    std::erase_if(entries_,
                  [&](const Entry& entry) { return entry.channel == channel && entry.number <= number; });
  }

  Snapshot snapshot() const {
    const std::scoped_lock lock(mutex_);
    Snapshot now{.begun = begun_};
    for (const auto& entry : entries_)
      now.latest_pending[static_cast<std::size_t>(entry.channel)] = entry.number;
    return now;
  }

  /// Returns the oldest, without its work.
  std::optional<Entry> age_by(std::chrono::milliseconds time) {
    const std::scoped_lock lock(mutex_);
    for (auto& entry : entries_) entry.age += time;
    if (entries_.empty()) return std::nullopt;
    return Entry{.channel = entries_[0].channel, .number = entries_[0].number, .age = entries_[0].age};
  }

  /// Drops what has ended, or returns NCCL's error. Asking NCCL can block for good, it throws after an error
  /// of the device, and a work with an error counts as completed though its kernel still waits.
  std::optional<std::string> poll() {
    std::unique_lock lock(mutex_);
    const auto entries = entries_;
    lock.unlock();
    try {
      ChannelNumbers ended{};
      for (const auto& entry : entries) {
        if (!entry.work || !entry.work->isCompleted()) continue;
        if (entry.is_nccl && entry.work->exception()) std::rethrow_exception(entry.work->exception());
        ended[static_cast<std::size_t>(entry.channel)] = entry.number;
      }
      for (std::size_t channel = 0; channel < ended.size(); ++channel)
        end(static_cast<ChannelId>(channel), ended[channel]);
    } catch (const std::exception& error) {
      return message_of(error);
    }
    return std::nullopt;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  ChannelNumbers begun_{};
};

}  // namespace lockstep::detail
