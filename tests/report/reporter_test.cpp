#include <lockstep/report/detail/json_log.hpp>
#include <lockstep/report/detail/record_file.hpp>
#include <lockstep/report/detail/tensorboard.hpp>
#include <lockstep/report/reporter.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <sys/wait.h>

#include <csignal>
#include <numeric>
#include <sstream>

#include "support/errors.hpp"
#include "support/faults.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace reporter_test {
using namespace lockstep;
using nlohmann::json;
using support::Says;
using Steps = std::vector<std::int64_t>;

StepRecord record_of(std::int64_t step, double loss) {
  return {.step = step, .samples = 8 * step, .global_batch = 8, .lr = 0.125, .loss = loss};
}

/// One start of a program. Its number is the loss of its steps.
void write_steps(const ReportOptions& options, std::int64_t steps_done, std::int64_t last, double start) {
  Reporter reporter(options, steps_done);
  for (auto step = steps_done + 1; step <= last; ++step) reporter.write(record_of(step, start));
}

ReportOptions files_in(const support::TempDir& folder) {
  return {.progress = false, .log = folder / "logs/log.jsonl", .tensorboard = folder / "events"};
}

std::vector<json> read_log(const std::filesystem::path& path) {
  std::vector<json> records;
  std::istringstream lines(support::read_file(path));
  for (std::string line; std::getline(lines, line);) records.push_back(json::parse(line));
  return records;
}

Steps logged_steps(const std::filesystem::path& path) {
  Steps steps;
  for (const auto& record : read_log(path)) steps.push_back(record.at("step"));
  return steps;
}

Steps steps_up_to(std::size_t last) {
  Steps steps(last);
  std::iota(steps.begin(), steps.end(), 1);
  return steps;
}

json read_events(const std::filesystem::path& folder, const std::filesystem::path& later = {}) {
  const support::TempDir out;
  support::Arguments command{support::peer("python"), support::source_path("tests/report/read_events.py"),
                             folder, out / "found.json"};
  if (!later.empty()) command.push_back(later);
  support::run_ok(command);
  return json::parse(support::read_file(out / "found.json"));
}

TEST_CASE("a log line has the step's numbers exactly, in a fixed order", "[report]") {
  const support::TempDir folder;
  Reporter reporter({.progress = false, .log = folder / "log"});
  reporter.write({.step = 1, .samples = 8, .global_batch = 8, .lr = 0, .loss = 0.1 + 0.2});
  reporter.write({.step = 5,
                  .samples = (1LL << 53) + 1,
                  .tokens = 640,
                  .global_batch = 16,
                  .epoch = 2,
                  .lr = 3e-5,
                  .loss = 2,
                  .metrics = {{"eval/accuracy", 0.5}}});
  CHECK(support::read_file(folder / "log") ==
        R"({"step":1,"samples":8,"global_batch":8,"epoch":0,"lr":0.0,"loss":0.30000000000000004})"
        "\n"
        R"({"step":5,"samples":9007199254740993,"global_batch":16,"epoch":2,"lr":3e-05,"loss":2.0,)"
        R"("tokens":640,"eval/accuracy":0.5})"
        "\n");
}

TEST_CASE("any metric name and any value reach the log and TensorBoard", "[report]") {
  const support::TempDir folder;
  const auto options = files_in(folder);
  const std::string awkward = "say \"hi\"\\\n\t{}";
  const std::string long_name(300, 'x');
  auto record = record_of(300, NAN);
  record.metrics = {{awkward, 1},       {"précision/損失", 2},
                    {"step", 3},        {"loss", 4},
                    {"bad\xFF", 5},     {"", 6},
                    {long_name, 7},     {"007", 8},
                    {"twice", 0},       {"twice", 9},
                    {"huge", -HUGE_VAL}};
  Reporter(options).write(record);

  const auto logged = read_log(options.log).at(0);
  const auto shown = read_events(options.tensorboard).at("fresh");
  int value = 0;
  for (const auto& name : std::vector<std::string>{awkward, "précision/損失", "metrics/step", "metrics/loss",
                                                   "bad\uFFFD", "metrics/", long_name, "007", "twice"}) {
    CAPTURE(name);
    CHECK(logged.at(name) == ++value);
    CHECK(shown.at(name) == json::array({{300, fmt::format("{}.0", value)}}));
  }
  CHECK(logged.at("step") == 300);
  CHECK(logged.at("loss").is_null());
  CHECK(logged.at("huge").is_null());
  CHECK(shown.at("loss") == json::array({{300, "nan"}}));
  CHECK(shown.at("huge") == json::array({{300, "-inf"}}));
  CHECK(shown.at("lr") == json::array({{300, "0.125"}}));
  CHECK(shown.at("samples") == json::array({{300, "2400.0"}}));
}

TEST_CASE("resumes leave each step once, also in a TensorBoard that stays open", "[report]") {
  const support::TempDir folder;
  const auto options = files_in(folder);
  write_steps(options, 0, 5, 1);
  write_steps(options, 3, 200, 2);
  std::filesystem::copy(options.tensorboard, folder / "watched");
  write_steps(options, 150, 150, 3);
  write_steps(options, 2, 4, 4);  // Back to a step that the first start wrote.

  std::vector<double> losses;
  for (const auto& record : read_log(options.log)) losses.push_back(record.at("loss"));
  CHECK(logged_steps(options.log) == steps_up_to(4));
  CHECK(losses == std::vector<double>{1, 1, 4, 4});

  const auto found = read_events(folder / "watched", options.tensorboard);
  const auto expected = json::array({{1, "1.0"}, {2, "1.0"}, {3, "4.0"}, {4, "4.0"}});
  CHECK(found.at("stored") == steps_up_to(4));
  CHECK(found.at("fresh").at("loss") == expected);
  CHECK(found.at("running").at("loss") == expected);
}

TEST_CASE("a resume after SIGKILL leaves no duplicate, stale or missing step", "[report]") {
  const support::TempDir folder;
  const auto options = files_in(folder);
  const pid_t child = ::fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    try {
      Reporter reporter(options);
      for (std::int64_t step = 1; step <= 170; ++step) reporter.write(record_of(step, 1));
      std::raise(SIGKILL);
    } catch (const std::exception&) {
      std::_Exit(1);
    }
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  REQUIRE(WIFSIGNALED(status));
  CHECK(logged_steps(options.log) == steps_up_to(170));

  write_steps(options, 130, 140, 2);
  CHECK(logged_steps(options.log) == steps_up_to(140));
  const auto found = read_events(options.tensorboard);
  CHECK(found.at("stored") == steps_up_to(140));
  CHECK(found.at("fresh").at("loss").at(129) == json{130, "1.0"});
  CHECK(found.at("fresh").at("loss").at(130) == json{131, "2.0"});
}

TEST_CASE("a file torn at any byte keeps exactly its whole records", "[report]") {
  const auto padding = GENERATE(std::string(), std::string(100, '\0'));
  const auto check_every_cut = [&](detail::RecordScan scan, const std::vector<std::string>& records) {
    std::string whole;
    for (const auto& record : records) {
      for (std::size_t cut = 1; cut < record.size(); ++cut) {
        std::istringstream torn(std::string(whole).append(record, 0, cut).append(padding));
        REQUIRE(scan(torn, 100) == std::ssize(whole));
      }
      whole += record;
    }
  };
  check_every_cut(detail::scan_json_log,
                  {detail::json_line(record_of(1, 1)), detail::json_line(record_of(20, 1))});
  check_every_cut(detail::scan_events, {detail::event_record(1, 0, detail::EventField::file_version, "a"),
                                        detail::event_record(1, 1, detail::EventField::summary, "b")});
}

TEST_CASE("a fresh run moves an earlier run's records aside", "[report]") {
  const support::TempDir folder;
  write_steps(files_in(folder), 0, 5, 1);
  CHECK_THAT(support::told_by([&] { write_steps(files_in(folder), 0, 2, 2); }),
             Says({"log.jsonl.1", "earlier-1"}));
  write_steps(files_in(folder), 0, 1, 3);
  CHECK(logged_steps(files_in(folder).log) == steps_up_to(1));
  CHECK(logged_steps(folder / "logs/log.jsonl.1") == steps_up_to(5));
  CHECK(logged_steps(folder / "logs/log.jsonl.2") == steps_up_to(2));
  CHECK(read_events(folder / "events/earlier-1").at("stored") == steps_up_to(5));
}

TEST_CASE("a log that an editor has saved resumes", "[report]") {
  const auto first = detail::json_line(record_of(1, 1)), second = detail::json_line(record_of(2, 1));
  const auto bare = [](const std::string& line) { return line.substr(0, line.size() - 1); };
  const auto contents =
      GENERATE_COPY(first + second + "\n", first + "\n" + second + " \n\n", first + bare(second),
                    "\ufeff" + bare(first) + "\r\n" + bare(second) + "\r\n\r\n");
  const support::TempDir folder;
  support::write_file(folder / "log", contents);
  write_steps({.progress = false, .log = folder / "log"}, 2, 3, 1);
  const auto log = support::read_file(folder / "log");
  CHECK(std::ranges::count(log, '{') == 3);
  CHECK(log.ends_with("\n" + detail::json_line(record_of(3, 1))));
}

TEST_CASE("a file that is not a log of ours is refused and left as it is", "[report]") {
  const auto ours = detail::json_line(record_of(1, 1));
  const auto contents = GENERATE_COPY(as<std::string>{}, "notes", "notes\n", "\n", std::string(9, '\0'),
                                      R"({"text":"a sample"})", "{\"step\":1,\"loss\":2.5}\n", "{\"step\":1}",
                                      "{\n  \"step\": 1\n}\n", ours + "notes\n", ours + "notes");
  const support::TempDir folder;
  support::write_file(folder / "file", contents);
  CHECK_THROWS_MATCHES(Reporter({.log = folder / "file"}), FileError,
                       Says({(folder / "file").string(), "choose another path"}));
  CHECK(support::read_file(folder / "file") == contents);
}

TEST_CASE("other programs' files in the TensorBoard folder are left alone", "[report]") {
  const support::TempDir folder;
  const auto name = GENERATE("events.out.tfevents.1700000000.host.1.0", "events.out.tfevents.", "a.lockstep");
  support::write_file(folder / name, "theirs");
  write_steps({.progress = false, .tensorboard = folder.path()}, 0, 2, 1);
  CHECK(support::read_file(folder / name) == "theirs");
}

TEST_CASE("a reporter says what it cannot do", "[report]") {
  const support::TempDir folder;
  support::write_file(folder / "file", "");
  CHECK_THROWS_MATCHES(Reporter({.log = folder.path()}), FileError, Says({folder.path().string()}));
  CHECK_THROWS_MATCHES(Reporter({.log = folder / "file/log"}), FileError, Says({"file"}));
  CHECK_THROWS_MATCHES(Reporter({.tensorboard = folder / "file"}), FileError, Says({"file"}));
  CHECK_THROWS_MATCHES(Reporter({}, -1), OptionError, Says({"steps_done", "-1"}));
  CHECK_THROWS_MATCHES(Reporter({}, 7).write(record_of(7, 1)), UsageError, Says({"step 7", "once"}));
  CHECK_THROWS_MATCHES(write_steps({.log = "/dev/full"}, 0, 1, 1), FileError, Says({"/dev/full", "space"}));

  Reporter discarding({.progress = false, .log = "/dev/null"});
  discarding.write(record_of(1, 1));
  CHECK_NOTHROW(discarding.finish());
}

TEST_CASE("reporting a loop of one's own", "[report]") {
  const support::TempDir out;
  const std::int64_t steps_done = 0, total_steps = 3;

  const ReportOptions options{.progress = true, .log = out / "log.jsonl", .tensorboard = out / "events"};
  Reporter reporter(options, steps_done, total_steps);
  for (auto step = steps_done + 1; step <= total_steps; ++step) {
    reporter.write(StepRecord{.step = step,
                              .samples = 64 * step,
                              .tokens = 4096 * step,
                              .global_batch = 64,
                              .epoch = 0,
                              .lr = 3e-4,
                              .loss = 2.5,
                              .metrics = {{"accuracy", 0.75}}});
  }
  reporter.flush();  // Before each checkpoint.
  reporter.print("a line above the bar");
  reporter.finish(TimeSpent{.data = 0.1, .compute = 2, .communication = 0.3, .checkpoint = 0.2});
  CHECK(support::read_file(options.log).starts_with(R"({"step":1,)"));
}

}  // namespace reporter_test
