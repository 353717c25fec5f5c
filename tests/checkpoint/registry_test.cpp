#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/train/fused_adamw.hpp>

#include <nlohmann/json.hpp>

#include "checkpoint/models.hpp"

namespace registry_test {
using namespace checkpoint_models;
using support::Says;
namespace optim = torch::optim;

/// Keeps nothing in the base class, and its options are of no known type.
class Decaying : public optim::Optimizer {
 public:
  struct Options : optim::OptimizerCloneableOptions<Options> {};
  explicit Decaying(std::vector<at::Tensor> parameters)
      : Optimizer(std::move(parameters), std::make_unique<Options>()) {}

  at::Tensor step(LossClosure = nullptr) override {
    const torch::NoGradGuard no_grad;
    rate_ *= 0.5;
    for (const auto& parameter : param_groups_[0].params()) {
      if (parameter.grad().defined()) parameter.sub_(parameter.grad() * rate_);
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override { archive.write("rate", rate_); }
  void load(torch::serialize::InputArchive& archive) override { archive.read("rate", rate_); }

 private:
  at::Tensor rate_ = torch::full({}, 0.1, support::device());
};

/// Adam with a count of its own, which is all that its save and load handle.
class WarmAdam : public optim::Adam {
 public:
  using Adam::Adam;

  at::Tensor step(LossClosure closure = nullptr) override {
    auto& options = param_groups_[0].options();
    const auto peak = options.get_lr();
    options.set_lr(peak * count_.add_(1).item<double>());
    auto loss = Adam::step(closure);
    options.set_lr(peak);
    return loss;
  }
  void save(torch::serialize::OutputArchive& archive) const override { archive.write("count", count_); }
  void load(torch::serialize::InputArchive& archive) override { archive.read("count", count_); }

 private:
  at::Tensor count_ = torch::zeros({});
};

struct PlainSubclass : optim::AdamW {
  using AdamW::AdamW;
};

std::unique_ptr<optim::Optimizer> make_optimizer(std::string_view kind, const Net& net) {
  const auto all = net.trained();
  if (kind == "SGD")
    return std::make_unique<optim::SGD>(all, optim::SGDOptions(0.1).momentum(0.9).nesterov(true));
  if (kind == "Adam") return std::make_unique<optim::Adam>(all, optim::AdamOptions(0.1).amsgrad(true));
  if (kind == "AdamW") return std::make_unique<optim::AdamW>(all, 0.1);
  if (kind == "FusedAdamW") return std::make_unique<FusedAdamW>(all, 0.1);
  if (kind == "RMSprop")
    return std::make_unique<optim::RMSprop>(all, optim::RMSpropOptions().momentum(0.5).centered(true));
  if (kind == "Adagrad")
    return std::make_unique<optim::Adagrad>(all, optim::AdagradOptions(0.1).lr_decay(0.1));
  if (kind == "WarmAdam") return std::make_unique<WarmAdam>(all);
  if (kind == "PlainSubclass") return std::make_unique<PlainSubclass>(all, 0.1);
  return std::make_unique<Decaying>(all);
}

TEST_CASE("every kind of optimizer resumes bit for bit, even into one that has moved on",
          "[checkpoint][device]") {
  const auto* kind = GENERATE("SGD", "Adam", "AdamW", "FusedAdamW", "RMSprop", "Adagrad", "WarmAdam",
                              "PlainSubclass", "Decaying");
  const int before = GENERATE(0, 3);
  CAPTURE(kind, before);
  const support::TempDir directory;
  Net unbroken(1), resumed(2);
  const auto first = make_optimizer(kind, unbroken), second = make_optimizer(kind, resumed);
  unbroken.train_steps(*first, before);
  checkpointer(directory.path(), unbroken, *first).save(before);
  unbroken.train_steps(*first, 2);

  resumed.train_steps(*second, 1);
  const auto* storage = resumed.turned.const_data_ptr();
  CHECK(checkpointer(directory.path(), resumed, *second).resume() == before);
  resumed.train_steps(*second, 2);
  CHECK(digest(resumed) == digest(unbroken));
  CHECK(resumed.turned.const_data_ptr() == storage);
  CHECK(resumed.turned.stride(0) == 1);
}

TEST_CASE("rates and moments are restored by name, twice over, into an optimizer built otherwise",
          "[checkpoint][device]") {
  const auto build = [](const Net& net, bool reversed) {
    std::vector<at::Tensor> a{net.first->weight, net.turned}, b{net.norm->weight, net.norm->bias};
    if (reversed) std::swap(b[0], b[1]);
    return optim::Adam(std::vector<optim::OptimizerParamGroup>{a, b}, 0.5);
  };
  const support::TempDir directory;
  Net unbroken(1), resumed(2);
  auto first = build(unbroken, false), second = build(resumed, true);
  {
    auto saving = checkpointer(directory.path(), unbroken, first);
    first.param_groups()[0].options().set_lr(0.01);
    first.param_groups()[1].options().set_lr(0.001);
    unbroken.train_steps(first, 3);
    saving.save(3);
  }
  unbroken.train_steps(first, 1);

  auto checkpoints = checkpointer(directory.path(), resumed, second);
  for (int load = 0; load < 2; ++load) {
    CHECK(checkpoints.resume() == 3);
    CHECK(second.param_groups()[0].options().get_lr() == 0.01);
    CHECK(second.param_groups()[1].options().get_lr() == 0.001);
    const auto& state = *second.state().at(resumed.turned.unsafeGetTensorImpl());
    CHECK(dynamic_cast<const optim::AdamParamState&>(state).exp_avg().strides() == resumed.turned.strides());
    resumed.train_steps(second, 1);
    CHECK(digest(resumed) == digest(unbroken));
  }
}

TEST_CASE("an optimizer of another kind, or over other parameters, is refused", "[checkpoint]") {
  const support::TempDir directory;
  Net net(1);
  const auto resume = [&](const Optimizers& optimizers) {
    return checkpointer(directory.path(), net, optimizers).resume();
  };
  optim::AdamW saved(net.trained(), 0.1), fewer(std::vector{net.tied, net.turned}),
      stranger(Net(2).trained());
  net.train_steps(saved, 1);
  checkpointer(directory.path(), net, saved).save(1);

  CHECK(resume(*make_optimizer("FusedAdamW", net)) == 1);
  CHECK_THROWS_MATCHES(resume(*make_optimizer("Adam", net)), OptionError,
                       Says({"AdamW in the checkpoint and Adam here"}));
  CHECK_THROWS_MATCHES(resume(fewer), OptionError, Says({"groups/0/parameters", "norm.bias"}));
  CHECK_THROWS_MATCHES(resume({saved, fewer}), OptionError, Says({"a list of 1", "of 2"}));
  CHECK_THROWS_MATCHES(resume(stranger), OptionError, Says({"F32 [4, 3]", "its module lacks"}));
}

TEST_CASE("an optimizer whose state would be lost is refused at the save", "[checkpoint]") {
  struct Forgetful : Decaying {
    using Decaying::Decaying;
    void save(torch::serialize::OutputArchive&) const override {}
  };
  const support::TempDir directory;
  Net net(1);
  Forgetful optimizer(net.trained());
  optimizer.state()[net.tied.unsafeGetTensorImpl()] = std::make_unique<optim::OptimizerParamState>();
  CHECK_THROWS_MATCHES(checkpointer(directory.path(), net, optimizer).save(1), OptionError,
                       Says({"override save"}));
}

enum class Phase : std::uint8_t { warm, cool };

struct Everything {
  std::uint64_t seed = 0;
  std::int64_t lowest = 0;
  std::vector<double> numbers{};
  float tenth = 0;
  Phase phase = Phase::warm;
  std::string bytes{};
  std::vector<bool> flags{false, false, false};
  std::optional<int> gained{}, lost = 1;
  std::map<std::string, std::pair<int, std::array<bool, 1>>> table{{"stale", {}}};
  std::vector<Counter> counters{};
  std::vector<at::Tensor> tensors{};

  void fields(auto&& field) {
    field("seed", seed);
    field("lowest", lowest);
    field("numbers", numbers);
    field("tenth", tenth);
    field("phase", phase);
    field("bytes", bytes);
    field("flags", flags);
    field("gained", gained);
    field("lost", lost);
    field("table", table);
    field("counters", counters);
    field("tensors", tensors);
  }
};

TEST_CASE("values of every kind come back exactly, under any names", "[checkpoint][device]") {
  using Limits = std::numeric_limits<double>;
  const auto grid = torch::arange(6, support::device()).view({2, 3});
  Everything saved{
      .seed = ~std::uint64_t{0},
      .lowest = std::numeric_limits<std::int64_t>::min(),
      .numbers = {-0.0, 0.1, Limits::denorm_min(), Limits::max(), -Limits::infinity(), Limits::quiet_NaN()},
      .tenth = 0.1F,
      .phase = Phase::cool,
      .bytes = std::string("\xFF\0é", 4),
      .flags = {true, false},
      .gained = 2,
      .lost = std::nullopt,
      .table = {{"a/b", {3, {true}}}},
      .counters = {{.count = 7}},
      .tensors = {grid.t(), grid > 2, grid.to(at::kBFloat16), grid.sum(), torch::empty({0, 2}), {}}};
  auto same_path = torch::ones({1}), reserved = torch::ones({2});
  Everything restored;
  const support::TempDir directory;
  const auto open = [&](Everything& everything) {
    auto checkpoints = checkpointer(directory.path());
    checkpoints.add("all", everything);
    checkpoints.add("all/tensors/0", same_path);
    checkpoints.add("__metadata__", reserved);
    return checkpoints;
  };
  open(saved).save(1);
  open(restored).resume();

  const auto plain = [](const Everything& e) {
    return std::tie(e.seed, e.lowest, e.tenth, e.phase, e.bytes, e.flags, e.gained, e.lost, e.table);
  };
  CHECK((plain(restored) == plain(saved)));
  CHECK(restored.counters.at(0).count == 7);
  for (std::size_t i = 0; i < saved.numbers.size(); ++i) {
    CHECK(std::bit_cast<std::uint64_t>(restored.numbers.at(i)) ==
          std::bit_cast<std::uint64_t>(saved.numbers[i]));
  }
  for (std::size_t i = 0; i < 5; ++i) {
    CHECK(restored.tensors.at(i).dtype() == saved.tensors[i].dtype());
    CHECK(restored.tensors.at(i).equal(saved.tensors[i]));
  }
  CHECK(!restored.tensors.at(5).defined());
}

/// Saves one object and resumes another under its name.
template <class Saved, class Restored>
void transfer(Saved saved, Restored& restored) {
  const support::TempDir directory;
  {
    auto checkpoints = checkpointer(directory.path());
    checkpoints.add("x", saved);
    checkpoints.save(1);
  }
  auto checkpoints = checkpointer(directory.path());
  checkpoints.add("x", restored);
  checkpoints.resume();
}

struct Growing : torch::nn::Module {
  at::Tensor weight = register_parameter("weight", torch::randn({2}));
  at::Tensor seen = torch::zeros({1});

  at::Tensor state() const { return seen; }
  void restore(const at::Tensor& saved) { seen = saved; }
};

TEST_CASE("a tensor keeps its storage, unless its object's restore takes it", "[checkpoint]") {
  auto learned = torch::zeros({2}, torch::requires_grad());
  const auto alias = learned;
  transfer(torch::ones({2}), learned);
  CHECK(alias.equal(torch::ones({2})));
  CHECK(learned.requires_grad());
  CHECK_THROWS_MATCHES(transfer(torch::ones({3}), learned), OptionError,
                       Says({"x is F32 [3]", "F32 [2] here"}));

  auto expanded = torch::zeros({1, 2}).expand({3, 2});
  transfer(torch::ones({3, 2}), expanded);
  CHECK(expanded.equal(torch::ones({3, 2})));

  const auto saved = std::make_shared<Growing>();
  saved->seen = torch::ones({5});
  Growing restored;
  transfer(saved, restored);
  CHECK(restored.seen.equal(saved->seen));
  CHECK(restored.weight.equal(saved->weight));
}

template <int Version, bool Extended>
struct Evolving {
  int version = Version, old = 0, added = 9;

  void fields(auto&& field) {
    field("version", version);
    field("old", old);
    if (Extended) field("added", added);
  }
};

TEST_CASE("a struct may gain fields only with a higher version", "[checkpoint]") {
  Evolving<1, false> first{.old = 5};
  Evolving<1, true> unversioned;
  Evolving<2, true> second;
  transfer(first, second);
  CHECK(second.old == 5);
  CHECK(second.added == 9);
  CHECK_THROWS_MATCHES(transfer(first, unversioned), OptionError,
                       Says({"x/added is absent in the checkpoint"}));
  CHECK_THROWS_MATCHES(transfer(unversioned, first), OptionError,
                       Says({"x/added is present in the checkpoint"}));
  CHECK_THROWS_MATCHES(transfer(Evolving<2, true>{}, first), OptionError, Says({"x/version is 2", "1 here"}));
}

TEST_CASE("a value that its type cannot hold is refused", "[checkpoint]") {
  std::uint8_t small = 1;
  CHECK_THROWS_MATCHES(transfer(256, small), OptionError, Says({"x is 256", "0 to 255"}));
  CHECK_THROWS_MATCHES(transfer(-1, small), OptionError, Says({"x is -1"}));
  CHECK_THROWS_MATCHES(transfer(0.5, small), OptionError, Says({"x is 0.5"}));
  CHECK(small == 1);
}

/// What tests/checkpoint/format1 holds. Its numbers are exact, so they are the same on any machine.
struct Committed {
  struct Notes {
    std::uint64_t seed = 0;
    double best = 0;
    std::string title{};
    std::optional<std::vector<int>> marks{};
    at::Tensor mask{};

    void fields(auto&& field) {
      field("seed", seed);
      field("best", best);
      field("title", title);
      field("marks", marks);
      field("mask", mask);
    }
  } notes;
  torch::nn::BatchNorm1d model{2};
  optim::AdamW optimizer{model->parameters()};
  RunSettings settings{.must_match = {{"seed", "42"}}, .affect_bits = {{"threads", "1"}}};
  Checkpointer checkpoints;

  explicit Committed(const fs::path& directory) : checkpoints(Group::single(), {.directory = directory}) {
    checkpoints.add("model", model);
    checkpoints.add("optimizer", model, optimizer);
    checkpoints.add("notes", notes);
  }
};

TEST_CASE("a checkpoint of format 1 still opens, and a save only adds to it", "[checkpoint]") {
  const support::TempDir directory;
  const auto committed = support::source_path("tests/checkpoint/format1");
  fs::copy(committed, directory.path(), fs::copy_options::recursive);
  Committed run(directory.path());
  REQUIRE(run.checkpoints.resume(run.settings) == 7);

  CHECK(run.model->weight.equal(torch::tensor({1.5, -2.0})));
  CHECK(run.model->running_var.equal(torch::tensor({0.25, 4.0})));
  CHECK(run.model->num_batches_tracked.item<std::int64_t>() == 7);
  const auto& options = dynamic_cast<const optim::AdamWOptions&>(run.optimizer.param_groups()[0].options());
  CHECK(options == optim::AdamWOptions(0.125).betas({0.5, 0.75}));
  REQUIRE(run.optimizer.state().size() == 1);
  const auto& state = dynamic_cast<optim::AdamWParamState&>(
      *run.optimizer.state().at(run.model->weight.unsafeGetTensorImpl()));
  CHECK(state.step() == 7);
  CHECK(state.exp_avg().equal(torch::tensor({0.5, 1.0})));
  CHECK(state.exp_avg_sq().equal(torch::tensor({2.0, 3.0})));
  CHECK(run.notes.seed == ~std::uint64_t{0});
  CHECK(run.notes.best == std::numeric_limits<double>::infinity());
  CHECK(run.notes.title == "naïve");
  CHECK(run.notes.marks == std::vector{1, -2});
  CHECK(run.notes.mask.equal(torch::tensor({true, false})));
  CHECK(newest_checkpoint(directory.path())->score == 0.5);

  run.checkpoints.save(7);
  const auto* tensors = "step-0000000007/tensors.safetensors";
  const auto saved_again = load_safetensors(directory / tensors).tensors;
  for (const auto& [name, tensor] : load_safetensors(committed / tensors).tensors)
    CHECK(saved_again.at(name).equal(tensor));
  const auto manifest_in = [](const fs::path& folder) {
    auto manifest = nlohmann::json::parse(support::read_file(folder / "step-0000000007/manifest.json"));
    for (const auto* name : {"crc32c", "format", "tensors"}) manifest.erase(name);
    return manifest;
  };
  for (const auto& change : nlohmann::json::diff(manifest_in(committed), manifest_in(directory.path()))) {
    CAPTURE(change);
    CHECK(change["op"] == "add");
  }
}

}  // namespace registry_test
