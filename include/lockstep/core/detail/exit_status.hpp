#pragma once

#include <lockstep/core/detail/require.hpp>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

namespace lockstep::detail {

/// Lost work that no exception can report, since a destructor found it. Unless it is withdrawn, the process
/// ends with a failing status, whatever `main` returns.
class LostWork {
 public:
  static bool is_reported() { return count > 0; }

  void report(std::string_view message) {
    note("error: {}", message);
    [[maybe_unused]] static const int registered = std::atexit([] {
      if (!is_reported()) return;
      std::fflush(nullptr);
      std::_Exit(EXIT_FAILURE);
    });
    if (!std::exchange(reported_, true)) ++count;
  }

  /// After a later save has kept that work.
  void withdraw() {
    if (std::exchange(reported_, false)) --count;
  }

 private:
  static inline std::atomic<int> count = 0;
  bool reported_ = false;
};

}  // namespace lockstep::detail
