#include <lockstep/run/detail/profiler.hpp>

#include "support/faults.hpp"
#include "support/training.hpp"

namespace profiler_test {
using namespace lockstep;
using namespace support;

const RankProgram training("profiled run", [](Group& group, const Json& job) {
  const std::filesystem::path folder = job["folder"].get<std::string>();
  RunOptions options{.batch = 8,
                     .micro_batch = 2,
                     .length = steps(9),
                     .full_determinism = true,
                     .checkpoints = {.directory = folder / "out", .every = steps(3)},
                     .stop = {.after_steps = job.value("stop", 9)}};
  if (job.contains("file")) options.profile.file = folder / job["file"].get<std::string>();
  if (job.contains("steps")) options.profile.steps = {job["steps"][0], job["steps"][1]};
  Run run(group, quiet(options));
  torch::nn::Linear model(1, 1);
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 1e-3);
  run.attach("model", model, optimizer);
  for (auto& step : run.steps(numbers(80))) {
    for (auto& ids : step) step.backward_mean(model(ids.unsqueeze(1)).mean(), ids.size(0));
    step.update();
  }
  return Json(weights_digest(model));
});

TEST_CASE("a trace reader finds the window's steps and each phase, and the run keeps its bits", "[run]") {
  const TempDir folder, plain;
  const auto digest =
      agreed(training.run(2, {{"folder", folder.path()}, {"file", "new/trace.json"}, {"steps", {5, 6}}}));
  CHECK(digest == training.run(1, {{"folder", plain.path()}})[0]);
  const auto output =
      run_ok({peer("python"), "-B", source_path("tests/run/read_trace.py"), folder / "new/trace.json"});
  const auto counts = Json::parse(output.substr(output.rfind("counts ") + 7));
  const Json expected{{"ProfilerStep#4", 0},       {"ProfilerStep#5", 1},      {"ProfilerStep#6", 1},
                      {"ProfilerStep#7", 0},       {"lockstep::data", 6},      {"lockstep::forward", 4},
                      {"lockstep::backward", 4},   {"lockstep::reduction", 2}, {"lockstep::optimizer", 2},
                      {"lockstep::checkpoint", 1}, {"aten::addmm", 4}};
  for (const auto& [name, count] : expected.items()) {
    CAPTURE(name);
    CHECK(counts.value(name, 0) == count);
  }
}

TEST_CASE("with no window, the trace has the first five steps after a resume, or as many as there are",
          "[run]") {
  const TempDir folder;
  training.run(1, {{"folder", folder.path()}, {"file", "first.json"}, {"stop", 2}});
  CHECK_THAT(read_file(folder / "first.json"), Says({"ProfilerStep#1", "ProfilerStep#2"}));
  training.run(1, {{"folder", folder.path()}, {"file", "second.json"}});
  CHECK_THAT(read_file(folder / "second.json"),
             Says({"ProfilerStep#3", "ProfilerStep#7"}) && !Says({"ProfilerStep#8"}));
}

TEST_CASE(
    "a trace that cannot be made is refused before the training, and one that is never reached is reported",
    "[run]") {
  const TempDir folder;
  const auto make = [](const ProfileOptions& profile) {
    const Run run(Group::single(), {.micro_batch = 1, .profile = profile});
  };
  CHECK_THROWS_MATCHES(make({.file = folder.path()}), FileError, Says({"cannot write"}));
  CHECK_THROWS_MATCHES(make({.steps = StepRange{1, 2}}), OptionError, Says({"profile.file"}));
  CHECK_THROWS_MATCHES(make({folder / "trace", StepRange{3, 2}}), OptionError,
                       Says({"profile.steps", "3 to 2"}));
  CHECK_THAT(told_by([&] { make({folder / "trace", StepRange{3, 4}}); }), Says({"none of the steps 3 to 4"}));
  CHECK_THROWS_MATCHES(lockstep::detail::require_profiler_in("CXX_FLAGS=-DNDEBUG -DUSE_FBGEMM"), OptionError,
                       Says({"without Kineto"}));
}

}  // namespace profiler_test
