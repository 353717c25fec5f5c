#include <lockstep/report/reporter.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/fit_micro_batch.hpp>
#include <lockstep/train/fused_adamw.hpp>
#include <lockstep/train/unscale_gradients.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

namespace fused_adamw_test {
using namespace lockstep;
using support::Json;
using support::Says;
using torch::optim::AdamWOptions;
using torch::optim::OptimizerParamGroup;
using Tensors = std::vector<torch::Tensor>;

torch::Tensor parameter_from(const torch::Tensor& values) {
  return values.detach().to(support::device()).clone().requires_grad_();
}

OptimizerParamGroup group_of(const Tensors& parameters, const AdamWOptions& options) {
  return {parameters, std::make_unique<AdamWOptions>(options)};
}

const AdamWOptions& options_of(const torch::optim::Optimizer& optimizer, std::size_t group) {
  return dynamic_cast<const AdamWOptions&>(optimizer.param_groups().at(group).options());
}

torch::optim::AdamWParamState& state_of(torch::optim::Optimizer& optimizer, const torch::Tensor& parameter) {
  return dynamic_cast<torch::optim::AdamWParamState&>(*optimizer.state().at(parameter.unsafeGetTensorImpl()));
}

/// The gradients depend only on the parameters.
void take_steps(torch::optim::Optimizer& optimizer, const Tensors& parameters, int steps) {
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    for (const auto& parameter : parameters) parameter.pow(3).sum().backward();
    optimizer.step();
  }
}

Json to_json(const torch::Tensor& tensor) {
  const auto values = tensor.detach().cpu();
  return std::vector<float>(values.data_ptr<float>(), values.data_ptr<float>() + values.numel());
}

TEST_CASE("FusedAdamW agrees with Python's AdamW", "[train][device][extra]") {
  torch::manual_seed(1);
  Tensors parameters;
  for (const int size : {67, 1, 130, 5}) parameters.push_back(parameter_from(torch::randn({size})));
  FusedAdamW optimizer(
      {group_of({parameters[0], parameters[1]}, AdamWOptions(0.05).weight_decay(0.3)),
       group_of({parameters[2], parameters[3]}, AdamWOptions().betas({0.5, 0.8}).eps(1e-3).amsgrad(true))},
      AdamWOptions(0.5).weight_decay(0.1));
  auto job = Json::parse(R"({"lr_factor": 0.9, "groups": [
      {"params": [0, 1], "lr": 0.05, "weight_decay": 0.3},
      {"params": [2, 3], "betas": [0.5, 0.8], "eps": 1e-3, "amsgrad": true}]})");
  for (const auto& parameter : parameters) job["parameters"].push_back(to_json(parameter));

  for (int step = 0; step < 20; ++step) {
    auto& gradients = job["steps"].emplace_back();
    for (int i = 0; i < 4; ++i) {
      const bool used = i == 0 || step % (i + 1) != 0;  // So that the step counts drift apart.
      parameters[i].mutable_grad() = used ? torch::randn_like(parameters[i]) : torch::Tensor();
      gradients.push_back(used ? to_json(parameters[i].grad()) : Json());
    }
    optimizer.step();
    for (auto& group : optimizer.param_groups()) group.options().set_lr(group.options().get_lr() * 0.9);
  }

  const support::TempDir folder;
  support::write_file(folder / "job", job.dump());
  support::run_ok({support::peer("python"), support::source_path("tests/train/python_adamw.py"),
                   folder / "job", folder / "results"});
  const auto results = Json::parse(support::read_file(folder / "results"));
  for (const auto* kind : {"fused", "plain"}) {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const auto expected = torch::tensor(results.at(kind).at(i).get<std::vector<float>>());
      CAPTURE(kind, i);
      CHECK((parameters[i].cpu() - expected).abs().max().item<double>() < 3e-6);
    }
  }
}

TEST_CASE("FusedAdamW leaves a parameter with no gradient untouched, state and all", "[train][device]") {
  const auto used = parameter_from(torch::ones({3})), rare = parameter_from(torch::ones({3}));
  FusedAdamW optimizer(Tensors{used, rare}, AdamWOptions(0.1).weight_decay(0.5));
  take_steps(optimizer, {used}, 1);
  CHECK(optimizer.state().size() == 1);
  take_steps(optimizer, {used, rare}, 1);
  const auto weights = rare.clone(), mean = state_of(optimizer, rare).exp_avg().clone();
  take_steps(optimizer, {used}, 2);
  CHECK(rare.equal(weights));
  CHECK(state_of(optimizer, rare).exp_avg().equal(mean));
  CHECK(state_of(optimizer, rare).step() == 1);
  CHECK(state_of(optimizer, used).step() == 4);
}

TEST_CASE("FusedAdamW reads gradients and moments of any layout, and mixes types", "[train][device]") {
  torch::manual_seed(2);
  const auto values = torch::randn({4, 3, 2, 2});
  const auto make = [&] {
    return Tensors{parameter_from(values.contiguous(at::MemoryFormat::ChannelsLast)),
                   parameter_from(values),
                   parameter_from(values.to(at::kDouble)),
                   parameter_from(values),
                   parameter_from(values[0][0][0][0]),
                   parameter_from(torch::empty({0}))};
  };
  auto ours = make(), stock = make();
  FusedAdamW fused(ours, 0.1);
  torch::optim::AdamW reference(stock, 0.1);
  for (int step = 0; step < 3; ++step) {
    const auto dense = torch::randn_like(values).to(support::device());
    const Tensors gradients{
        dense,       dense[0].expand_as(dense), dense.to(at::kDouble).transpose(2, 3), dense.to_sparse(),
        dense.sum(), torch::empty_like(ours[5])};
    for (std::size_t i = 0; i < ours.size(); ++i) {
      ours[i].mutable_grad() = gradients[i];
      stock[i].mutable_grad() = gradients[i].to_dense();
    }
    fused.step();
    reference.step();
    // As a checkpoint may give it back.
    state_of(fused, ours[0]).exp_avg(state_of(fused, ours[0]).exp_avg().contiguous().cpu());
  }
  for (std::size_t i = 0; i < ours.size(); ++i) CHECK(ours[i].allclose(stock[i], 1e-5, 1e-6));
}

TEST_CASE("FusedAdamW rolls back to a saved state bit for bit", "[train][device]") {
  torch::manual_seed(3);
  const Tensors parameters{parameter_from(torch::randn({40})), parameter_from(torch::randn({40}))};
  FusedAdamW optimizer(parameters, 0.1);
  take_steps(optimizer, {parameters[0]}, 3);  // The saved state lacks the second parameter.
  const auto saved_weights = torch::stack(parameters).detach();
  std::stringstream saved;
  torch::save(optimizer, saved);
  take_steps(optimizer, parameters, 2);
  const auto unbroken = torch::stack(parameters);

  torch::serialize::InputArchive nothing;
  CHECK_THROWS(optimizer.load(nothing));
  CHECK(state_of(optimizer, parameters[0]).step() == 5);

  for (int i = 0; i < 2; ++i) parameters[i].detach().copy_(saved_weights[i]);
  torch::load(optimizer, saved);
  take_steps(optimizer, parameters, 2);
  CHECK(torch::stack(parameters).equal(unbroken));
}

TEST_CASE("a FusedAdamW group keeps options that equal LibTorch's defaults", "[train]") {
  const auto fresh = [] { return Tensors{parameter_from(torch::ones({2}))}; };
  const auto defaults = AdamWOptions(0.5).weight_decay(0.1);
  FusedAdamW optimizer({group_of(fresh(), {}), OptimizerParamGroup(fresh())}, defaults);
  optimizer.add_param_group(group_of(fresh(), {}));
  CHECK(options_of(optimizer, 0) == AdamWOptions());
  CHECK(options_of(optimizer, 1) == defaults);
  CHECK(options_of(optimizer, 2) == AdamWOptions());
}

TEST_CASE("weight_decay_groups spares biases and norms, and a tied weight steps once", "[train]") {
  torch::nn::Linear linear(3, 3);
  const torch::nn::LayerNorm norm(std::vector<std::int64_t>{3});
  const torch::nn::Sequential model(linear, norm, linear);
  FusedAdamW optimizer(weight_decay_groups(model->parameters(), AdamWOptions(0.5).weight_decay(1)));
  const auto weight = linear->weight.clone(), bias = linear->bias.clone();
  for (auto& parameter : model->parameters()) parameter.mutable_grad() = torch::zeros_like(parameter);
  optimizer.step();
  CHECK(linear->weight.equal(weight / 2));
  CHECK(linear->bias.equal(bias));
  CHECK(norm->weight.equal(torch::ones({3})));
  CHECK(options_of(optimizer, 1).lr() == 0.5);
  CHECK(weight_decay_groups(norm->parameters(), {}).size() == 1);
}

TEST_CASE("FusedAdamW runs a closure with gradients on, and returns its loss", "[train]") {
  const auto weight = parameter_from(torch::ones({2}));
  FusedAdamW optimizer(Tensors{weight});
  const torch::NoGradGuard no_grad;
  const auto loss = optimizer.step([&] {
    auto sum = weight.sum();
    sum.backward();
    return sum;
  });
  CHECK(loss.item<float>() == 2);
  CHECK(weight.max().item<float>() < 1);
}

TEST_CASE("FusedAdamW refuses what cannot work, before it updates anything", "[train]") {
  const Tensors parameters{parameter_from(torch::ones({2})), parameter_from(torch::ones({3}))};
  CHECK_THROWS_MATCHES(FusedAdamW(parameters, -1), OptionError, Says({"lr is -1"}));
  CHECK_THROWS_MATCHES(FusedAdamW({group_of(parameters, AdamWOptions().betas({0.9, 1}))}), OptionError,
                       Says({"betas is 1"}));
  CHECK_THROWS_MATCHES(FusedAdamW({group_of(parameters, {}), group_of({parameters[1]}, {})}), OptionError,
                       Says({"[3]", "group 1"}));
  FusedAdamW optimizer({group_of({parameters[0]}, {}), group_of({parameters[1]}, {})});
  CHECK_THROWS_MATCHES(optimizer.add_param_group({{}, std::make_unique<torch::optim::SGDOptions>(0.1)}),
                       OptionError, Says({"AdamWOptions"}));

  take_steps(optimizer, parameters, 1);
  const auto before = parameters[0].clone();
  state_of(optimizer, parameters[1]).exp_avg(torch::zeros({1}));
  CHECK_THROWS_MATCHES(optimizer.step(), OptionError, Says({"[3]", "[1]"}));
  CHECK(parameters[0].equal(before));
  CHECK(state_of(optimizer, parameters[0]).step() == 1);

  const Tensors with_gaps{torch::ones({4, 2}).select(1, 0).requires_grad_()};
  FusedAdamW other(with_gaps);
  CHECK_THROWS_MATCHES(take_steps(other, with_gaps, 1), OptionError, Says({"gaps"}));
}

TEST_CASE("options and state of precision and the optimizer", "[train]") {
  LossScaler scaler(LossScalerOptions{
      .initial_scale = 8, .growth_factor = 2, .backoff_factor = 0.5, .growth_interval = 100, .min_scale = 1});
  scaler.restore(LossScaler::State{.version = 1, .scale = 4, .good_steps = 7});
  CHECK(scaler.state().scale == 4);

  const Autocast cached(torch::kCPU, Precision::bf16, WeightCache::on);
  const Autocast exact(torch::kCPU, Precision::fp32, WeightCache::off);
  CHECK(to_string(Precision::bf16) == "bf16");

  FusedAdamW optimizer(torch::nn::Linear(1, 1)->parameters(), 3e-4);
  optimizer.add_param_group(torch::nn::Linear(1, 1)->parameters());
  CHECK(optimizer.param_groups().size() == 2);
}

}  // namespace fused_adamw_test
