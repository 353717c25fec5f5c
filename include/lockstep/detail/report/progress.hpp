#pragma once

#include <lockstep/detail/report/progress_text.hpp>
#include <lockstep/report/record.hpp>

#include <sys/ioctl.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>

namespace lockstep::detail {

/// Speeds from running totals. It starts at the first record, whose own step includes warming up.
class Speedometer {
 public:
  /// The past fades by a factor of e every `memory_seconds`, which may be infinite.
  explicit Speedometer(double memory_seconds) : memory_seconds_(memory_seconds) {}

  void observe(const StepRecord& record, double seconds) {
    const Totals now{seconds, static_cast<double>(record.step), static_cast<double>(record.samples),
                     static_cast<double>(record.tokens)};
    if (last_) {
      const double fade = std::exp((last_->seconds - seconds) / memory_seconds_);
      for (const auto total : {&Totals::seconds, &Totals::steps, &Totals::samples, &Totals::tokens}) {
        recent_.*total = recent_.*total * fade + (now.*total - (*last_).*total);
      }
    }
    last_ = now;
  }

  void restart() { *this = Speedometer(memory_seconds_); }

  Speed speed() const {
    if (recent_.seconds <= 0) return {};
    return {recent_.steps / recent_.seconds, recent_.samples / recent_.seconds,
            recent_.tokens / recent_.seconds};
  }

 private:
  struct Totals {
    double seconds = 0, steps = 0, samples = 0, tokens = 0;
  };

  double memory_seconds_;
  std::optional<Totals> last_;
  Totals recent_;
};

/// Progress on standard error: a bar that is redrawn in place on a terminal, and else a line now and then.
/// A failure to write is ignored, as it is no reason to stop training.
class ProgressDisplay {
 public:
  ProgressDisplay(std::int64_t steps_done, std::optional<std::int64_t> total_steps)
      : steps_before_(steps_done), total_steps_(total_steps) {}
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay() { end_line(); }

  void update(StepRecord record) {
    const double now = seconds();
    recent_.observe(record, now);
    overall_.observe(record, now);
    last_ = std::move(record);
    last_is_shown_ = false;
    if (now < next_showing_) return;
    next_showing_ = now + (on_terminal_ ? 0.1 : 10);
    show();
  }

  /// Takes the bar off the screen while `print` runs.
  void make_room_for(const auto& print) {
    if (bar_is_open_) put("\r\x1b[K");
    print();
    if (bar_is_open_) show();
  }

  void finish(const TimeSpent& time) {
    if (!last_is_shown_) show();
    end_line();
    if (!last_) return;
    put(summary_text(last_->step - steps_before_, seconds(), overall_.speed(), time) + '\n');
    steps_before_ = std::exchange(last_, std::nullopt)->step;
    start_ = Clock::now();
    next_showing_ = 0;
    recent_.restart();
    overall_.restart();
  }

 private:
  /// Standard output counts too: through a pipe to `tee`, its lines would land in the middle of the bar.
  static bool is_terminal() {
    const char* kind = std::getenv("TERM");
    return ::isatty(STDERR_FILENO) == 1 && ::isatty(STDOUT_FILENO) == 1 &&
           (kind == nullptr || std::string_view(kind) != "dumb");
  }

  /// Asked anew each time, as the window may be resized. The last column is the cursor's.
  static std::size_t terminal_columns() {
    winsize size{};
    return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col - 1U : 79U;
  }

  static void put(std::string_view text) {
    std::fwrite(text.data(), 1, text.size(), stderr);
    std::fflush(stderr);
  }

  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  void show() {
    if (on_terminal_) {
      put('\r' + progress_text(*last_, total_steps_, recent_.speed(), terminal_columns()) + "\x1b[K");
    } else {
      put(progress_text(*last_, total_steps_, recent_.speed(), std::nullopt) + '\n');
    }
    bar_is_open_ = on_terminal_;
    last_is_shown_ = true;
  }

  void end_line() {
    if (std::exchange(bar_is_open_, false)) put("\n");
  }

  using Clock = std::chrono::steady_clock;

  std::int64_t steps_before_;
  std::optional<std::int64_t> total_steps_;
  bool on_terminal_ = is_terminal();
  Clock::time_point start_ = Clock::now();
  Speedometer recent_{20};
  Speedometer overall_{HUGE_VAL};
  std::optional<StepRecord> last_;
  double next_showing_ = 0;
  bool last_is_shown_ = true;
  bool bar_is_open_ = false;
};

}  // namespace lockstep::detail
