#pragma once

#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/run/options.hpp>

#include <chrono>
#include <optional>
#include <utility>

namespace lockstep::detail {

/// This rank's reasons to interrupt a run: its time limit, and signals while a loop runs.
class InterruptWatch {
 public:
  InterruptWatch(StopOptions options, bool host_keeps_signals) : options_(std::move(options)) {
    if (host_keeps_signals && options_.signals == StopOptions().signals) options_.signals.clear();
  }

  void catch_signals() { signals_.emplace(options_.signals); }
  void release_signals() noexcept { signals_.reset(); }

  bool is_due() const {
    const bool late =
        options_.time_limit && std::chrono::steady_clock::now() - start_ >= *options_.time_limit;
    return late || (signals_ && signals_->received() != 0);
  }

 private:
  StopOptions options_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::optional<SignalWatch> signals_;
};

}  // namespace lockstep::detail
