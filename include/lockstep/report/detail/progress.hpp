#pragma once

#include <lockstep/report/record.hpp>

#include <fmt/format.h>

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Counts per second. 0 if unknown.
struct Speed {
  double steps = 0;
  double samples = 0;
  double tokens = 0;
};

/// Three digits: "0.25", "812", "12.3k", "4.5M".
inline std::string short_count(double count) {
  constexpr std::array suffixes = {"", "k", "M", "G", "T"};
  std::size_t power = 0;
  for (; count >= 999.5 && power + 1 < suffixes.size(); ++power) count /= 1000;
  return fmt::format("{:.3g}{}", count, suffixes[power]);
}

/// "0:07", "12:30", "3:05:00", "2d 04h".
inline std::string clock_time(double seconds) {
  const auto whole = std::llround(std::clamp(seconds, 0.0, 1e12));
  if (whole >= 86400) return fmt::format("{}d {:02}h", whole / 86400, whole / 3600 % 24);
  if (whole >= 3600) return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
  return fmt::format("{}:{:02}", whole / 60, whole % 60);
}

inline std::string throughput_text(const Speed& speed) {
  if (speed.tokens > 0) return short_count(speed.tokens) + " tokens/s";
  return speed.samples > 0 ? short_count(speed.samples) + " samples/s" : "";
}

/// UTF-8 text with a space for each control character, which would move the cursor.
inline std::string without_controls(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool two_byte_control = byte >= 0x80 && byte < 0xA0 && shown.ends_with('\xC2');
    if (two_byte_control) shown.pop_back();
    shown += two_byte_control || byte < ' ' || byte == 0x7F ? ' ' : c;
  }
  return shown;
}

inline std::string bar_text(double done, std::size_t columns) {
  const auto filled = static_cast<std::size_t>(std::clamp(done, 0.0, 1.0) * static_cast<double>(columns - 2));
  auto cells = std::string(filled, '=') + '>';
  cells.resize(columns - 2, ' ');
  return '[' + cells + ']';
}

/// One line about a step. Given the columns of a terminal, it has a bar and sheds parts until it fits.
inline std::string progress_text(const StepRecord& record, std::optional<std::int64_t> total_steps,
                                 const Speed& speed, std::optional<std::size_t> columns) {
  constexpr std::size_t shortest_bar = 7;
  constexpr std::size_t longest_bar = 27;
  constexpr std::string_view gap = "  ";
  const auto total = total_steps.value_or(0);
  const auto left = static_cast<double>(total - record.step);

  enum Part : std::size_t { step, bar, loss, lr, batch, throughput, time_left, first_metric };
  std::vector<std::string> parts(first_metric);
  parts[step] = total > 0 ? fmt::format("{}/{}", record.step, total) : fmt::format("{}", record.step);
  if (!columns || total <= 0) parts[step].insert(0, "step ");
  if (columns && total > 0) parts[bar].resize(shortest_bar);
  parts[loss] = fmt::format("loss {:#.4g}", record.loss);
  if (parts[loss].ends_with('.')) parts[loss].pop_back();
  parts[lr] = fmt::format("lr {:.1e}", record.lr);
  parts[batch] = fmt::format("batch {}", record.global_batch);
  parts[throughput] = throughput_text(speed);
  if (left > 0 && speed.steps > 0) parts[time_left] = clock_time(left / speed.steps) + " left";
  for (const auto& [name, value] : record.metrics) {
    parts.push_back(fmt::format("{} {:.4g}", without_controls(name), value));
  }

  if (columns) {
    std::size_t used = parts[step].size();
    const auto keep_if_it_fits = [&](std::size_t part) {
      // No character takes more columns than it has bytes.
      const auto needed = parts[part].empty() ? 0 : gap.size() + parts[part].size();
      if (used + needed > *columns) return parts[part].clear();
      used += needed;
    };
    for (const auto part : {loss, time_left, throughput, bar, lr, batch}) keep_if_it_fits(part);
    for (std::size_t part = first_metric; part < parts.size(); ++part) keep_if_it_fits(part);
    parts[step].resize(std::min(parts[step].size(), *columns));
    if (!parts[bar].empty()) {
      // In steps, so that the bar does not change its length with every digit beside it.
      const auto length = std::min(shortest_bar + (*columns - used) / 10 * 10, longest_bar);
      parts[bar] = bar_text(static_cast<double>(record.step) / static_cast<double>(total), length);
    }
  }

  std::string line;
  for (const auto& part : parts) {
    if (!part.empty()) line.append(line.empty() ? "" : gap).append(part);
  }
  return line;
}

/// Where the time went. `speed` is the mean over the steps.
inline std::string summary_text(std::int64_t steps, double seconds, const Speed& speed,
                                const TimeSpent& time) {
  const auto duration = [](double value) {
    return value < 60 ? fmt::format("{:.2f} s", value) : clock_time(value);
  };
  auto text = fmt::format("{} step{} in {}", steps, steps == 1 ? "" : "s", duration(seconds));
  if (const auto throughput = throughput_text(speed); !throughput.empty()) text += ", " + throughput;

  const double total = time.data + time.compute + time.communication + time.checkpoint;
  if (!(total > 0)) return text;
  for (const auto& [name, spent] :
       {std::pair{"data", time.data}, std::pair{"compute", time.compute},
        std::pair{"communication", time.communication}, std::pair{"checkpoint", time.checkpoint}}) {
    text += fmt::format("\n  {:<13} {:>8} {:>4.0f}%", name, duration(spent), 100 * spent / total);
  }
  return text;
}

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

  /// The width is read anew each time, as the window may be resized. The last column is the cursor's.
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
