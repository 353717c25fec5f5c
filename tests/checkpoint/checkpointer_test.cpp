#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/checkpoint/weights.hpp>
#include <lockstep/train/model.hpp>

#include <sys/resource.h>

#include <csignal>

#include "checkpoint/models.hpp"
#include "support/files.hpp"

namespace checkpointer_test {
using namespace checkpoint_models;
using support::Json;
using support::Says;

struct Job {
  Net net;
  torch::optim::AdamW optimizer{net.trained(), 0.1};
  Counter counter;
  Checkpointer checkpoints;

  Job(const Group& group, const CheckpointOptions& options, std::uint64_t seed, std::int64_t width = 4)
      : net(seed, width), checkpoints(group, options) {
    checkpoints.add("net", net);
    checkpoints.add("optimizer", net, optimizer);
    checkpoints.add("counter", counter);
  }

  void train_to(std::int64_t step) {
    net.train_steps(optimizer, static_cast<int>(step - counter.count));
    counter.count = step;
  }
};

const RunSettings settings{.must_match = {{"seed", "1"}, {"dataset size", "48"}},
                           .affect_bits = {{"threads", "1"}}};

std::uint32_t save_steps(const fs::path& directory, std::initializer_list<int> steps) {
  Job job(Group::single(support::device()), {.directory = directory}, 1);
  job.checkpoints.resume(settings);
  for (const int step : steps) {
    job.train_to(step);
    job.checkpoints.save(step);
  }
  return digest(job.net);
}

TEST_CASE("a refused resume gives both values and leaves every object as it was", "[checkpoint][device]") {
  const support::TempDir directory;
  save_steps(directory.path(), {5});
  const std::string_view change = GENERATE("shape", "dtype", "name", "object", "settings", "restore");
  CAPTURE(change);
  Job job(Group::single(support::device()), {.directory = directory.path()}, 2, change == "shape" ? 6 : 4);
  auto current = settings;
  int extra = 0;
  if (change == "dtype") job.net.norm->to(at::kDouble);
  if (change == "name") job.net.register_buffer("novel", torch::ones({1}));
  if (change == "object") job.checkpoints.add("extra", extra);
  if (change == "settings") current.must_match = {{"seed", "2"}, {"ranks", "3"}};
  if (change == "restore") job.counter.limit = 4;
  const std::map<std::string_view, Says> messages{
      {"shape", {"step-0000000005", "first.weight is F32 [4, 3] in the file and F32 [6, 3] here"}},
      {"dtype", {"norm.bias is F32 [4] in the file and F64 [4] here"}},
      {"name", {"the file lacks novel"}},
      {"object", {"extra is absent in the checkpoint", "allow_changes"}},
      {"settings", {"seed is 1 in the checkpoint and 2 here", "ranks is absent", "dataset size is 48"}},
      {"restore", {"over the limit"}}};
  const auto before = digest(job.net);
  job.optimizer.param_groups()[0].options().set_lr(0.7);

  CHECK_THROWS_MATCHES(job.checkpoints.resume(current), std::runtime_error, messages.at(change));
  CHECK(digest(job.net) == before);
  CHECK(job.optimizer.state().empty());
  CHECK(job.optimizer.param_groups()[0].options().get_lr() == 0.7);
  CHECK(job.counter.count == 0);
}

TEST_CASE("settings and objects may change when they are named", "[checkpoint]") {
  const support::TempDir directory;
  const auto saved = save_steps(directory.path(), {5});
  Net net(2);
  torch::optim::SGD optimizer(net.trained(), 0.1);
  int extra = 3;
  const auto resume = [&](std::vector<std::string> allow_changes) {
    auto checkpoints = checkpointer(directory.path(), std::move(allow_changes));
    checkpoints.add("net", net);
    checkpoints.add("optimizer", net, optimizer);
    checkpoints.add("extra", extra);
    return checkpoints.resume({.must_match = {{"seed", "2"}, {"dataset size", "48"}}});
  };
  CHECK_THROWS_MATCHES(resume({"seed", "optimizer", "extra"}), OptionError, Says({"counter is present"}));
  CHECK(resume({"seed", "optimizer", "extra", "counter", "net"}) == 5);
  CHECK(digest(net) == saved);
  CHECK(extra == 3);
}

TEST_CASE("a checkpointer refuses names and calls that cannot work", "[checkpoint]") {
  auto checkpoints = checkpointer({});
  int value = 0;
  torch::nn::Linear empty(nullptr);
  checkpoints.add("value", value);
  CHECK_THROWS_MATCHES(checkpoints.add("value", value), OptionError, Says({"two objects", "value"}));
  CHECK_THROWS_MATCHES(checkpoints.add("", value), OptionError, Says({"empty"}));
  CHECK_THROWS_MATCHES(checkpoints.add("\xFF", value), OptionError, Says({"UTF-8"}));
  CHECK_THROWS_MATCHES(checkpoints.add("model", empty), OptionError, Says({"model", "empty"}));
  CHECK_THROWS_MATCHES(checkpoints.save(-1), OptionError, Says({"-1"}));
  CHECK_THROWS_MATCHES(Checkpointer(Group::single(), {.keep = 0}), OptionError, Says({"keep is 0"}));
  CHECK(!checkpoints.resume());
  CHECK_THROWS_MATCHES(checkpoints.add("late", value), UsageError, Says({"late", "after the resume"}));
}

TEST_CASE("a background save holds the state at its call, and ends before its checkpointer",
          "[checkpoint][device]") {
  const support::TempDir directory, expected;
  save_steps(expected.path(), {2});
  {
    Job job(Group::single(support::device()), {.directory = directory.path(), .background = true}, 1);
    job.checkpoints.resume(settings);
    for (const int step : {1, 2}) {
      job.train_to(step);
      job.checkpoints.save(step);
      if (step == 2) job.net.tied.detach().zero_();
    }
  }
  const auto* manifest = "step-0000000002/manifest.json";
  CHECK(support::read_file(directory / manifest) == support::read_file(expected / manifest));
}

/// A write that would take a file past `bytes` calls the handler and fails, as on a full disk.
void limit_file_size(rlim_t bytes, void (*handler)(int) = SIG_IGN) {
  rlimit limit{};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  limit.rlim_cur = std::min(bytes, limit.rlim_max);
  ::setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
}

const support::RankProgram two_saves("checkpoint two saves", [](Group& group, const Json& arguments) -> Json {
  const fs::path directory = arguments.at("directory").get<std::string>();
  // The other ranks have no file system in common with the main one.
  Job job(group, {.directory = group.is_main() ? directory : directory / "unused"}, arguments.at("seed"));
  const auto resumed = job.checkpoints.resume(settings).value_or(0);
  for (auto step = resumed + 5; step <= 10; step += 5) {
    job.train_to(step);
    if (step == 10 && group.is_main() && arguments.at("kill").get<bool>()) {
      const auto half = fs::file_size(directory / "step-0000000005/tensors.safetensors") / 2;
      limit_file_size(half, [](int) { std::raise(SIGKILL); });
    }
    job.checkpoints.save(step);
  }
  Job unbroken(group, {}, 1);
  unbroken.train_to(10);
  return {{"resumed", resumed}, {"equals unbroken", digest(job.net) == digest(unbroken.net)}};
});

TEST_CASE("after a kill in the middle of a save, all ranks resume from the one before",
          "[checkpoint][device]") {
  const support::TempDir directory, results;
  support::Process killed(
      two_saves.command(2, {{"directory", directory.path()}, {"seed", 1}, {"kill", true}}, results.path()));
  REQUIRE(killed.wait().status != 0);
  REQUIRE(fs::file_size(directory / ".lockstep-partial-step-0000000010/tensors.safetensors") > 0);

  const auto ranks = two_saves.run(2, {{"directory", directory.path()}, {"seed", 2}, {"kill", false}});
  const Json expected{{"resumed", 5}, {"equals unbroken", true}};
  CHECK(ranks == std::vector<Json>(2, expected));
  CHECK(newest_checkpoint(directory.path())->step == 10);
  CHECK(!fs::exists(directory / ".lockstep-partial-step-0000000010"));
  CHECK(!fs::exists(directory / "unused"));
}

template <class Kind>
std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Kind& error) {
    return error.what();
  }
  return "no error";
}

const support::RankProgram failures("checkpoint failures", [](Group& group, const Json& arguments) -> Json {
  CheckpointOptions options{.directory = arguments.at("directory").get<std::string>(),
                            .lock_timeout = std::chrono::milliseconds(0)};
  Json seen;
  for (const bool background : {false, true}) {
    options.background = background;
    Job job(group, options, 2);
    seen["second job"] = error_of<FileError>([&] { Checkpointer(group, options); });

    const auto before = digest(job.net);
    if (group.rank() == 2) job.counter.limit = 0;
    seen["restore"] = error_of<std::runtime_error>([&] { job.checkpoints.resume(settings); });
    seen["untouched"] = digest(job.net) == before && job.counter.count == 0;
    job.counter.limit = 100;
    auto current = settings;
    current.affect_bits = {{"threads", "8"}};
    seen["resumed"] = job.checkpoints.resume(current).value();
    seen["digest"] = digest(job.net);

    limit_file_size(1000);
    seen["full"].push_back(error_of<FileError>([&] { job.checkpoints.save(20); }));
    seen["full"].push_back(error_of<FileError>([&] { job.checkpoints.save(21); }));
    seen["full"].push_back(error_of<FileError>([&] { job.checkpoints.save(22); }));
    seen["full"].push_back(error_of<FileError>([&] { job.checkpoints.wait(); }));
    limit_file_size(RLIM_INFINITY);
  }
  return seen;
});

TEST_CASE("every rank learns of a failure, and the user is warned of damage and of changed bits",
          "[checkpoint][device]") {
  const support::TempDir directory, results;
  const auto saved = save_steps(directory.path(), {5});
  save_steps(directory.path(), {10});
  const auto damaged = directory / "step-0000000010/tensors.safetensors";
  auto bytes = support::read_file(damaged);
  bytes.back() = static_cast<char>(bytes.back() ^ 1);
  support::write_file(damaged, bytes);

  const auto output = support::run_ok(failures.command(3, {{"directory", directory.path()}}, results.path()));
  CHECK_THAT(output, Says({"passing over a damaged checkpoint: " + damaged.string(),
                           "threads is 1 in the checkpoint and 8 here, so the bits may differ"}));
  for (const auto& seen : support::RankProgram::read_results(3, results.path())) {
    CHECK_THAT(seen.at("second job").get<std::string>(), Says({"in use by another job"}));
    CHECK_THAT(seen.at("restore").get<std::string>(), Says({"over the limit"}));
    CHECK(seen.at("untouched") == true);
    CHECK(seen.at("resumed") == 5);
    CHECK(seen.at("digest") == saved);
    // A background save reports at the next save, or at the wait.
    const std::string_view expected[] = {"20/tensors", "21/tensors", "22/tensors", "no error",
                                         "no error",   "20/tensors", "no error",   "22/tensors"};
    for (std::size_t i = 0; i < 8; ++i)
      CHECK_THAT(seen.at("full").at(i).get<std::string>(), Says({expected[i]}));
  }
  CHECK(std::distance(fs::directory_iterator(directory.path()), {}) == 4);  // Two are locks.
}

struct History {
  int version = 1;
  double best_loss = std::numeric_limits<double>::infinity();
  std::vector<double> losses{};

  void fields(auto&& field) {
    field("version", version);
    field("best_loss", best_loss);
    field("losses", losses);
  }
};
static_assert(lockstep::Saveable<History> && lockstep::Saveable<torch::nn::Linear>);
static_assert(!lockstep::Saveable<std::vector<void*>> && !lockstep::Saveable<const int>);

double train_one_step(torch::nn::Linear& model, torch::optim::Optimizer& optimizer) {
  optimizer.zero_grad();
  const auto loss = model(torch::ones({1, 4})).square().sum();
  loss.backward();
  optimizer.step();
  return loss.item<double>();
}

void train(const lockstep::Group& group, const std::filesystem::path& directory, std::int64_t steps) {
  torch::nn::Linear model(4, 2);
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);
  History history;

  lockstep::Checkpointer checkpoints(
      group, {.directory = directory, .keep = 2, .keep_best = lockstep::Better::lower, .background = true});
  checkpoints.add("model", model);
  checkpoints.add("optimizer", model, optimizer);
  checkpoints.add("history", history);
  const auto done = checkpoints.resume({.must_match = {{"seed", "42"}}, .affect_bits = {{"threads", "1"}}});

  for (auto step = done.value_or(0) + 1; step <= steps; ++step) {
    const double loss = train_one_step(model, optimizer);
    history.losses.push_back(loss);
    if (step % 5 == 0) checkpoints.save(step, loss);
  }
  checkpoints.wait();
  CHECK(std::ssize(history.losses) == steps);
}

TEST_CASE("a loop saves, resumes and finds its checkpoints", "[checkpoint]") {
  const support::TempDir temporary;
  const auto& directory = temporary.path();
  train(lockstep::Group::single(), directory, 10);
  train(lockstep::Group::single(), directory, 15);

  const std::vector<lockstep::CheckpointInfo> all = lockstep::list_checkpoints(directory);
  CHECK(all.back().step == 15);
  CHECK(all.back().score.has_value());
  CHECK(lockstep::newest_checkpoint(directory)->path == all.back().path);
  CHECK(lockstep::best_checkpoint(directory, lockstep::Better::higher).has_value());

  torch::nn::Linear model(4, 2);
  const auto best = lockstep::best_checkpoint(directory, lockstep::Better::lower);
  lockstep::load_weights(model, best->path, {.model = "model"});
  lockstep::export_weights(model, directory / "best.safetensors");

  const lockstep::LoadWeightsOptions lenient{
      .prefix = "", .allow_missing = true, .allow_unexpected = true, .convert_dtype = true};
  const lockstep::LoadedWeights loaded =
      lockstep::load_weights(*model, directory / "best.safetensors", lenient);
  CHECK(loaded.missing.empty());
  CHECK(loaded.unexpected.empty());

  const auto digest = lockstep::weights_digest(std::as_const(model));
  lockstep::export_weights(std::as_const(*model), directory / "again.safetensors");
  lockstep::load_weights(model.ptr(), directory / "again.safetensors");
  CHECK(lockstep::weights_digest(std::as_const(*model)) == digest);
}

TEST_CASE("without a directory there are no checkpoints", "[checkpoint]") {
  const lockstep::CheckpointOptions options{.every = lockstep::steps(100),
                                            .keep_best = std::nullopt,
                                            .allow_changes = {"seed"},
                                            .lock_timeout = std::chrono::seconds(5)};
  lockstep::Checkpointer checkpoints(lockstep::Group::single(), options);
  checkpoints.save(1);
  CHECK(!checkpoints.resume(lockstep::RunSettings{}));
}

TEST_CASE("a setting that must now match is compared with one that the checkpoint let change",
          "[checkpoint]") {
  const support::TempDir folder;
  const auto resume = [&](const lockstep::RunSettings& settings) {
    lockstep::Checkpointer checkpoints(lockstep::Group::single(), {.directory = folder.path()});
    checkpoints.resume(settings);
    checkpoints.save(1);
  };
  resume({.may_change = {{"data", "a"}}});
  CHECK_THROWS_MATCHES(resume({.match_if_saved = {{"data", "b"}}}), lockstep::OptionError,
                       support::Says({"data is a"}));
  CHECK_NOTHROW(resume({.match_if_saved = {{"data", "a"}}}));
}

}  // namespace checkpointer_test
