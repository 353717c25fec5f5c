#pragma once

#include <fmt/format.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// The label of an update. Deadlock detection relies on a rank making no Group call in it while
/// collectives of the step channel are pending.
inline constexpr const char* update_activity = "update";

/// The label of a wait for the OverlapVote.
inline constexpr const char* vote_activity = "backward";

inline constexpr const char* nccl_start_activity = "the start of NCCL";

/// What a rank tells the launcher that has started it on its own host. All zeros at first.
struct RankNotes {
  std::atomic<std::int64_t> step;
  /// Rises after a failure, for as long as the watchdog lets the rank live.
  std::atomic<std::int64_t> beats;
  std::atomic<bool> is_final;  ///< True if its failure would only come again after a restart.
};

/// What a rank is doing, for failure reports. Its main thread writes this, and its watchdog reads it.
struct Activity {
  std::atomic<const char*> label{""};
  std::atomic<std::int64_t> step{-1};
  std::atomic<bool> waits_for_turn{false};  ///< In `main_first`.
  /// How long the latest step took, in a loop that can save after a failure. Else 0.
  std::atomic<std::chrono::milliseconds> step_time{std::chrono::milliseconds(0)};
  std::atomic<int> exit_delays{0};
  std::atomic<RankNotes*> notes{nullptr};
};

/// While this lives, a failure of the job does not make the watchdog end the process.
class ExitDelay {
 public:
  explicit ExitDelay(Activity& activity) : activity_(activity) { ++activity_.exit_delays; }
  ExitDelay(const ExitDelay&) = delete;
  ExitDelay& operator=(const ExitDelay&) = delete;
  ~ExitDelay() { --activity_.exit_delays; }

 private:
  Activity& activity_;
};

inline std::string describe_activity(std::string_view label, std::int64_t step) {
  return fmt::format("in {}{}", label.empty() ? "the program's own code" : label,
                     step >= 0 ? fmt::format(" at step {}", step) : "");
}

}  // namespace lockstep::detail
