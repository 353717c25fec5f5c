#pragma once

#include <lockstep/comm/signals.hpp>
#include <lockstep/run/options.hpp>

#include <chrono>
#include <optional>
#include <vector>

namespace lockstep {

/// Why the loop over a run's steps ended. The same on every rank.
enum class Ending {
  none,         ///< It has not, or it was left by `break`.
  finished,     ///< The run reached its length or the end of its data, or `finish` was called.
  stopped,      ///< By `request_stop` or `stop.after_steps`.
  interrupted,  ///< By a signal or `stop.time_limit`. `launch` then returns `interrupted_status`.
};

namespace detail {

/// What one rank may wish and all must do. The wishes ride on the flags of an update's exchange.
class Votes {
 public:
  explicit Votes(StopOptions options) : options_(std::move(options)) {}

  void open() {
    signals_.emplace(options_.signals);
    agreed_ = Ending::none;
  }
  void close() noexcept { signals_.reset(); }

  void request_stop() { stop_ = true; }
  void request_skip() { skip_ = true; }

  void cast(std::vector<bool>& flags) {
    const bool late =
        options_.time_limit && std::chrono::steady_clock::now() - start_ >= *options_.time_limit;
    const bool interrupt = late || (signals_ && signals_->received() != 0);
    flags.insert(flags.end(), {std::exchange(skip_, false), std::exchange(stop_, false), interrupt});
  }

  /// Reads the flags of all ranks, and returns whether any asked to skip the update.
  bool count(const std::vector<bool>& flags) {
    const auto votes = flags.end() - 3;
    if (votes[1] && agreed_ == Ending::none) agreed_ = Ending::stopped;
    if (votes[2]) agreed_ = Ending::interrupted;
    return votes[0];
  }

  Ending agreed() const { return agreed_; }

 private:
  StopOptions options_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::optional<SignalWatch> signals_;
  bool stop_ = false;
  bool skip_ = false;
  Ending agreed_ = Ending::none;
};

}  // namespace detail
}  // namespace lockstep
