#pragma once

#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/run/options.hpp>

#include <chrono>
#include <optional>
#include <thread>
#include <utility>

namespace lockstep::detail {

/// This rank's reasons to interrupt a run: its time limit, signals while a loop runs, and the pause of an
/// earlier loop on the group.
class InterruptWatch {
 public:
  InterruptWatch(Group group, StopOptions options) : group_(std::move(group)), options_(std::move(options)) {
    if (state_of(group_).host_keeps_signals && options_.signals == StopOptions().signals)
      options_.signals.clear();
  }

  /// A run that was paused itself may go on.
  void enter_loop() {
    signals_.emplace(options_.signals);
    if (std::exchange(has_paused_, false)) state_of(group_).interrupted = state_of(group_).must_pause = false;
  }

  /// A signal that came too late for this loop is left for the next.
  void leave_loop() noexcept {
    if (signals_ && signals_->received() != 0) state_of(group_).must_pause = true;
    signals_.reset();
  }

  bool is_due() const {
    const bool late =
        options_.time_limit && std::chrono::steady_clock::now() - start_ >= *options_.time_limit;
    return late || (signals_ && signals_->received() != 0);
  }

  /// `is_own` is false if only an earlier loop's pause has kept this one from training.
  void pause(bool is_own) {
    has_paused_ = is_own;
    auto& state = state_of(group_);
    state.interrupted = state.must_pause = true;
    if (state.launch_thread == std::this_thread::get_id()) throw Interrupted();
  }

 private:
  Group group_;
  StopOptions options_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::optional<SignalWatch> signals_;
  bool has_paused_ = false;
};

}  // namespace lockstep::detail
