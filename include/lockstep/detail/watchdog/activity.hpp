#pragma once

#include <fmt/format.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// The label of an update. Deadlock detection relies on a rank making no Group call in it while
/// collectives of the step channel are pending.
inline constexpr const char* update_activity = "update";

inline constexpr const char* nccl_start_activity = "the start of NCCL";

/// What a rank is doing, for failure reports. Its main thread writes this, and its watchdog reads it.
struct Activity {
  std::atomic<const char*> label{""};
  std::atomic<std::int64_t> step{-1};
  std::atomic<bool> waits_for_turn{false};  ///< In `main_first`.
};

inline std::string describe_activity(std::string_view label, std::int64_t step) {
  return fmt::format("in {}{}", label.empty() ? "the program's own code" : label,
                     step >= 0 ? fmt::format(" at step {}", step) : "");
}

}  // namespace lockstep::detail
