// A reader gives the right samples, well mixed, or refuses on opening.
#include <lockstep/checkpoint/safetensors.hpp>

#include "support/line.hpp"

namespace real_files_test {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;
using Indices = std::vector<std::int64_t>;

/// 100 files of 1024 rows, each of one class.
struct SortedFiles {
  at::Tensor inputs, labels;
  Shards files{Indices(100, 1024)};

  std::int64_t size() const { return files.total(); }
  const Shards& shards() const { return files; }
  auto get_batch(std::span<const std::int64_t> indices) const {
    const auto rows = torch::tensor(Indices(indices.begin(), indices.end()));
    return std::pair(inputs.index_select(0, rows), labels.index_select(0, rows));
  }
};

TEST_CASE("files that are sorted by class train as well as the same rows in memory", "[data]") {
  set_seed(1);
  const auto labels = torch::arange(100).repeat_interleave(1024);
  const auto inputs =
      (0.8 * torch::randn({100, 32})).index_select(0, labels) + 1.2 * torch::randn({labels.numel(), 32});
  const auto accuracy_from = [&](auto dataset) {
    Run run(Group::single(), quiet({.micro_batch = 256, .length = epochs(1)}));
    torch::nn::Linear model(32, 100);
    torch::optim::Adam optimizer(model->parameters(), 0.03);
    run.attach("model", model, optimizer);
    for (auto& step : run.steps(dataset)) {
      for (auto& [x, y] : step) step.backward_mean(torch::cross_entropy_loss(model(x), y), y.size(0));
      step.update();
    }
    return model(inputs).argmax(1).eq(labels).to(at::kDouble).mean().item<double>();
  };
  const auto in_memory = accuracy_from(InMemory(std::pair(inputs, labels)));
  CHECK(accuracy_from(SortedFiles{inputs, labels}) > in_memory - 0.01);
  CHECK(accuracy_from(SortedFiles{inputs, labels, Shards(Indices(100, 1024), {512, 32})}) < in_memory - 0.1);
}

TEST_CASE("spread blocks give each sample once, whatever the files' lengths", "[plan]") {
  const auto shuffle =
      GENERATE(BlockShuffle{}, BlockShuffle{3, 4, true}, BlockShuffle{1, 1, true}, BlockShuffle{7, 50, true});
  const auto sizes = GENERATE(Indices{1}, Indices{100, 0, 7, 61}, Indices{20'000, 33, 15'001});
  DistributedSampler sampler({.shards = Shards(sizes, shuffle)});
  Indices seen, all(sampler.size());
  std::ranges::copy(sampler, std::back_inserter(seen));
  std::ranges::sort(seen);
  std::iota(all.begin(), all.end(), 0);
  CHECK((seen == all));
}

TEST_CASE("the order of spread blocks has fixed values", "[plan]") {
  DistributedSampler sampler({.seed = 1, .batch_size = 4, .shards = Shards({20'000, 33, 15'001})});
  CHECK(sampler.next_batch()->items == Indices{1710, 26603, 23592, 5964});
}

struct Numbered {
  Shards files;

  std::int64_t size() const { return files.total(); }
  const Shards& shards() const { return files; }
  std::int64_t get(std::int64_t index) const { return index; }
};

TEST_CASE("a run, loader or sampler that was started with coarse blocks goes on with them", "[data]") {
  Numbered coarse{Shards({30'000, 20'000}, {512, 32})}, by_default{Shards({30'000, 20'000})};
  const TempDir folder;
  const RunOptions options = quiet({.micro_batch = 4, .checkpoints = {.directory = folder.path()}});
  const auto next_step_of = [&](Numbered& dataset) {
    Run run(Group::single(), options);
    OneWeight model(torch::kCPU);
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    run.attach("model", model, optimizer);
    auto steps = run.steps(dataset);
    auto& step = *steps.next();
    Indices indices;
    for ([[maybe_unused]] auto& batch : step)
      indices = step.indices(), step.backward_mean(model.weight * 1, 1);
    step.update();
    return indices;
  };
  DistributedSampler stored({.batch_size = 4, .shards = coarse.files}),
      sampler({.batch_size = 4, .shards = by_default.files});
  CHECK(next_step_of(coarse) == stored.next_batch()->items);
  sampler.restore(stored.state());
  for (const int step : {2, 3}) {
    const auto expected = stored.next_batch()->items;
    CHECK(sampler.next_batch()->items == expected);
    CHECK(step_indices(by_default, options, step) == expected);
    CHECK(next_step_of(by_default) == expected);
  }
  Loader first(coarse, {.batch = 4}), second(by_default, {.batch = 4});
  second.restore(first.state());
  CHECK(second.begin()->begin()->equal(*first.begin()->begin()));
}

struct Bert : torch::nn::Module {
  torch::nn::LayerNorm norm = register_module("LayerNorm", torch::nn::LayerNorm(Indices{2}));
  torch::nn::Linear head = register_module("classifier", torch::nn::Linear(2, 1));
};

/// A safetensors file with a header of one's own.
void write_with_header(const fs::path& path, const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  write_file(path, std::string(reinterpret_cast<const char*>(&length), 8) + header + data);
}

TEST_CASE(
    "a Hugging Face folder loads with its old names and its other files, and what stays unloaded is listed",
    "[checkpoint]") {
  const TempDir folder;
  const std::array<float, 4> values{2, 3, 4, 5};
  write_with_header(folder / "model.safetensors",
                    R"({"LayerNorm.gamma":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
                    R"("LayerNorm.beta":{"dtype":"F32","shape":[2],"data_offsets":[8,16]},)"
                    R"("scales\u001b[2J":{"dtype":"F6_E2M3","shape":[3],"data_offsets":[16,19]}})",
                    std::string(reinterpret_cast<const char*>(values.data()), 16) + "abc");
  write_file(folder / "manifest.json", R"({"name": "an app"})");
  Bert model;
  CHECK_THAT(
      told_by([&] { load_weights(model, folder.path(), {.allow_missing = true, .allow_unexpected = true}); }),
      Says({"classifier.bias, classifier.weight", "scales\\x1b[2J"}) && !Says({"LayerNorm", "\x1b"}));
  CHECK(values_of(torch::cat(model.norm->parameters())) == std::vector<double>{2, 3, 4, 5});
  CHECK_THROWS_MATCHES(load_safetensors(folder / "model.safetensors"), FileError,
                       Says({"scales\\x1b[2J", "F6_E2M3"}));
  CHECK_THROWS_MATCHES(load_safetensors(folder / "\x1b]0;title\a"), FileError, Says({"\\x1b]0;title\\x07"}));
}

TEST_CASE("an index that names a file outside its folder is refused", "[checkpoint]") {
  const TempDir folder;
  Bert model;
  export_weights(model, folder / "outside");
  const std::string place = GENERATE_REF(std::string("a/../../outside"), (folder / "outside").string());
  write_file(folder / "hub/model.safetensors.index.json",
             Json{{"weight_map", {{"LayerNorm.bias", place}}}}.dump());
  CHECK_THROWS_MATCHES(load_weights(model, folder / "hub", {.allow_missing = true}), FileError,
                       Says({"outside its folder"}));
}

TEST_CASE("an export keeps the permissions of the file that it replaces", "[checkpoint]") {
  const TempDir folder;
  const auto own = fs::perms::owner_read | fs::perms::owner_write;
  write_file(folder / "weights", "");
  fs::permissions(folder / "weights", own);
  export_weights(Bert(), folder / "weights");
  CHECK((fs::status(folder / "weights").permissions() == own));
}

TEST_CASE("a huge line or header is refused before it is read whole", "[report]") {
  const TempDir folder;
  write_file(folder / "log", R"({"step":1,)");
  fs::resize_file(folder / "log", std::uintmax_t{64} << 30);
  CHECK_THROWS_MATCHES(diff_runs(folder / "log", folder / "log"), FileError,
                       Says({"limit of 67108864 bytes"}));
  CHECK_THROWS_MATCHES(Reporter({.progress = false, .log = folder / "log"}), FileError,
                       Says({"limit of 67108864 bytes"}));
  write_with_header(folder / "weights", R"({"a":)" + std::string(5'000'000, ','), "");
  CHECK_THROWS_MATCHES(load_safetensors(folder / "weights"), FileError, Says({"the limit is 4000000"}));
}

TEST_CASE("the log of a mixture of many sources stays small, and has each of them now and then", "[run]") {
  const TempDir folder;
  std::vector<MixtureSource> sources;
  sources.reserve(1000);
  for (int index = 0; index < 1000; ++index) sources.push_back({"source" + std::to_string(index), 1, 1});
  Run run(Group::single(), quiet({.micro_batch = 8,
                                  .length = steps(200),
                                  .loader = {.sampling = Mixture(sources)},
                                  .report = {.log = folder / "log"}}));
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  for (auto& step : run.steps(numbers(1000))) {
    for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * 1, 1);
    step.update();
  }
  CHECK(fs::file_size(folder / "log") < 200 * 1000);
  CHECK_THAT(read_file(folder / "log"), Says({"source999/samples"}));
}

}  // namespace real_files_test
