#include <lockstep/core/detail/file.hpp>
#include <lockstep/report/detail/progress.hpp>
#include <lockstep/report/reporter.hpp>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>

#include <fcntl.h>

#include <array>
#include <cstdlib>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace progress_test {
using namespace lockstep;
using detail::progress_text;
using support::Says;

StepRecord sample_record() {
  return {.step = 250,
          .samples = 16000,
          .tokens = 1024000,
          .global_batch = 64,
          .lr = 3e-4,
          .loss = 2.5,
          .metrics = {{"accuracy", 0.75}}};
}
constexpr detail::Speed speed{.steps = 2, .samples = 128, .tokens = 8192};

/// Sends standard output and error to a descriptor while `body` runs.
void with_output_to(int descriptor, const auto& body) {
  std::fflush(nullptr);
  const std::array saved{::dup(STDOUT_FILENO), ::dup(STDERR_FILENO)};
  ::dup2(descriptor, STDOUT_FILENO);
  ::dup2(descriptor, STDERR_FILENO);
  body();
  ::dup2(saved[0], STDOUT_FILENO);
  ::dup2(saved[1], STDERR_FILENO);
  for (const int copy : saved) ::close(copy);
}

std::string shown_in_file(const auto& body) {
  const support::TempDir folder;
  with_output_to(detail::File(folder / "out", detail::File::Mode::append).descriptor(), body);
  return support::read_file(folder / "out");
}

std::string shown_on_terminal(unsigned short columns, const char* kind, const auto& body) {
  const int screen = ::posix_openpt(O_RDWR | O_NOCTTY);
  REQUIRE(screen >= 0);
  REQUIRE(::grantpt(screen) == 0);
  REQUIRE(::unlockpt(screen) == 0);
  const int terminal = ::open(::ptsname(screen), O_RDWR | O_NOCTTY);
  const winsize size{24, columns, 0, 0};
  REQUIRE(::ioctl(terminal, TIOCSWINSZ, &size) == 0);
  ::setenv("TERM", kind, 1);
  with_output_to(terminal, body);
  ::close(terminal);

  std::string shown;
  for (char c = 0; ::read(screen, &c, 1) == 1;) shown += c;
  ::close(screen);
  return shown;
}

void short_run(const ReportOptions& options = {}) {
  Reporter reporter(options, 10, 13);
  for (std::int64_t step = 11; step <= 13; ++step) {
    reporter.write({.step = step, .samples = 4 * step, .global_batch = 4, .lr = 0.1, .loss = 1});
    if (step == 11) reporter.print("a note");
  }
  reporter.finish({.data = 1, .compute = 6, .communication = 2, .checkpoint = 1});
}

TEST_CASE("a progress line shows everything when there is room", "[report]") {
  CHECK(progress_text(sample_record(), 1000, speed, 200) ==
        "250/1000  [======>                  ]  loss 2.500  lr 3.0e-04  batch 64  8.19k tokens/s  6:15 left  "
        "accuracy 0.75");
  CHECK(progress_text(sample_record(), 1000, speed, 79) ==
        "250/1000  [=>   ]  loss 2.500  lr 3.0e-04  batch 64  8.19k tokens/s  6:15 left");
  CHECK(progress_text(sample_record(), std::nullopt, {.steps = 2, .samples = 128}, std::nullopt) ==
        "step 250  loss 2.500  lr 3.0e-04  batch 64  128 samples/s  accuracy 0.75");
}

TEST_CASE("a progress line fits any terminal, and keeps what matters most", "[report]") {
  auto record = sample_record();
  record.metrics.insert(record.metrics.begin(), {"損失\n\x1b[2J\u009B", NAN});
  for (std::size_t columns = 0; columns < 200; ++columns) {
    const auto line = progress_text(record, 1000, speed, columns);
    REQUIRE(line.size() <= columns);
    REQUIRE(line.find_first_of("\n\x1b\x9B") == std::string::npos);
  }
  CHECK(progress_text(record, 1000, speed, 39) == "250/1000  loss 2.500  6:15 left");
  CHECK_THAT(progress_text(record, 100, speed, 200), Says({"250/100", "=]"}) && !Says({"left"}));
}

TEST_CASE("counts and times are short at any size", "[report]") {
  CHECK(detail::short_count(0.25) == "0.25");
  CHECK(detail::short_count(999.7) == "1k");
  CHECK(detail::short_count(45.6e6) == "45.6M");
  CHECK(detail::clock_time(59.6) == "1:00");
  CHECK(detail::clock_time(3 * 3600 + 5 * 60) == "3:05:00");
  CHECK(detail::clock_time(52 * 3600) == "2d 04h");
}

TEST_CASE("the speed counts only this process's steps, and follows a change of pace", "[report]") {
  detail::Speedometer meter(20);
  std::int64_t step = 1000;
  double seconds = 60;
  const auto advance = [&](int steps, double pace) {
    for (int i = 0; i < steps; ++i, ++step)
      meter.observe({.step = step, .samples = 8 * step}, seconds += pace);
  };
  advance(1, 0);
  CHECK(meter.speed().steps == 0);
  advance(5, 0.5);
  CHECK(meter.speed().samples == Catch::Approx(16));
  advance(100, 2);
  CHECK(meter.speed().steps == Catch::Approx(0.5).epsilon(0.01));
}

TEST_CASE("off a terminal, progress is plain lines and a summary", "[report]") {
  const auto shown = shown_in_file([] { short_run(); });
  CHECK(shown.starts_with("step 11/13  loss 1.000  lr 1.0e-01  batch 4\na note\n"));
  CHECK_THAT(shown, Says({"\nstep 13/13", "\n3 steps in ", "samples/s\n  data            1.00 s   10%\n",
                          "compute         6.00 s   60%", "communication", "checkpoint"}));
  CHECK(shown.find_first_of("\r\x1b") == std::string::npos);
  CHECK(shown_in_file([] { short_run({.progress = false}); }) == "a note\n");
  CHECK(shown_on_terminal(80, "dumb", [] { short_run(); }).find('\x1b') == std::string::npos);
}

TEST_CASE("on a terminal, the bar is redrawn in place and makes room for printed lines", "[report]") {
  const auto wide = shown_on_terminal(120, "xterm", [] { short_run(); });
  CHECK_THAT(wide, Says({"\r11/13  [===", "\r\x1b[Ka note\r\n\r11/13", "\r13/13", "\n3 steps"}));
  CHECK_THAT(shown_on_terminal(20, "xterm", [] { short_run(); }), Says({"\r13/13  loss 1.000\x1b[K"}));
}

TEST_CASE("steps after a summary get progress and a summary of their own", "[report]") {
  const auto shown = shown_in_file([] {
    Reporter reporter({});
    for (const std::int64_t step : {2, 5}) {
      reporter.write({.step = step});
      reporter.finish();
    }
  });
  CHECK_THAT(shown, Says({"\n2 steps in", "\nstep 5 ", "\n3 steps in"}));
}

TEST_CASE("a run that ends early leaves the cursor on a new line", "[report]") {
  CHECK(shown_on_terminal(80, "xterm", [] { Reporter({}).write(sample_record()); }).ends_with('\n'));
}

}  // namespace progress_test
