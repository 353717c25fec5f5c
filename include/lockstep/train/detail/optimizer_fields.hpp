// What LibTorch's own optimizers keep, by name.
#pragma once

#include <lockstep/train/fused_adamw.hpp>

#include <ATen/core/Tensor.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <typeinfo>
#include <utility>
#include <vector>

namespace lockstep::detail {

template <class T>
using FieldPointers = std::vector<std::pair<const char*, T*>>;

struct OptimizerFields {
  FieldPointers<double> numbers{};
  FieldPointers<bool> flags{};
  FieldPointers<at::Tensor> tensors{};  ///< Each is undefined, or has its parameter's shape.
  std::int64_t* step = nullptr;
};

struct OptimizerKind {
  const char* name;
  const std::type_info* optimizer_type;
  const std::type_info* options_type;
  const std::type_info* state_type;
  OptimizerFields (*option_fields)(torch::optim::OptimizerOptions&);
  OptimizerFields (*state_fields)(torch::optim::OptimizerParamState&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*new_state)();
};

template <class Options>
OptimizerFields option_fields(torch::optim::OptimizerOptions& options) {
  auto& typed = static_cast<Options&>(options);
  OptimizerFields fields{.numbers = {{"lr", &typed.lr()}, {"weight_decay", &typed.weight_decay()}}};
  const auto number = [&](const char* name, double& value) { fields.numbers.emplace_back(name, &value); };
  const auto flag = [&](const char* name, bool& value) { fields.flags.emplace_back(name, &value); };
  if constexpr (requires { typed.eps(); }) number("eps", typed.eps());
  if constexpr (requires { typed.momentum(); }) number("momentum", typed.momentum());
  if constexpr (std::same_as<Options, torch::optim::SGDOptions>) {
    number("dampening", typed.dampening());
    flag("nesterov", typed.nesterov());
  } else if constexpr (std::same_as<Options, torch::optim::RMSpropOptions>) {
    number("alpha", typed.alpha());
    flag("centered", typed.centered());
  } else if constexpr (std::same_as<Options, torch::optim::AdagradOptions>) {
    number("lr_decay", typed.lr_decay());
    number("initial_accumulator_value", typed.initial_accumulator_value());
  } else {
    number("beta1", std::get<0>(typed.betas()));
    number("beta2", std::get<1>(typed.betas()));
    flag("amsgrad", typed.amsgrad());
  }
  return fields;
}

template <class State>
OptimizerFields state_fields(torch::optim::OptimizerParamState& state) {
  auto& typed = static_cast<State&>(state);
  OptimizerFields fields;
  const auto tensor = [&](const char* name, at::Tensor& value) { fields.tensors.emplace_back(name, &value); };
  if constexpr (requires { typed.step(); }) fields.step = &typed.step();
  if constexpr (requires { typed.momentum_buffer(); }) tensor("momentum_buffer", typed.momentum_buffer());
  if constexpr (requires { typed.sum(); }) tensor("sum", typed.sum());
  if constexpr (requires { typed.square_avg(); }) {
    tensor("square_avg", typed.square_avg());
    tensor("grad_avg", typed.grad_avg());
  }
  if constexpr (requires { typed.exp_avg(); }) {
    tensor("exp_avg", typed.exp_avg());
    tensor("exp_avg_sq", typed.exp_avg_sq());
    tensor("max_exp_avg_sq", typed.max_exp_avg_sq());
  }
  return fields;
}

template <class Optimizer, class Options, class State>
OptimizerKind optimizer_kind(const char* name) {
  const auto new_state = []() -> std::unique_ptr<torch::optim::OptimizerParamState> {
    return std::make_unique<State>();
  };
  return {name,           &typeid(Optimizer),     &typeid(Options),
          &typeid(State), option_fields<Options>, state_fields<State>,
          new_state};
}

/// An optimizer's kind, by the type of its options. Null if that is none of LibTorch's, or differs between
/// its groups.
inline const OptimizerKind* kind_of(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  static const OptimizerKind kinds[] = {
      optimizer_kind<optim::SGD, optim::SGDOptions, optim::SGDParamState>("SGD"),
      optimizer_kind<optim::Adam, optim::AdamOptions, optim::AdamParamState>("Adam"),
      optimizer_kind<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
      optimizer_kind<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop"),
      optimizer_kind<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("Adagrad")};
  for (const auto& kind : kinds) {
    bool fits = !optimizer.param_groups().empty();
    for (const auto& group : optimizer.param_groups()) {
      const auto& options = group.options();
      fits = fits && typeid(options) == *kind.options_type;
    }
    if (fits) return &kind;
  }
  return nullptr;
}

/// True if the fields of `kind` are known to be all that the optimizer keeps.
inline bool is_stock(const torch::optim::Optimizer& optimizer, const OptimizerKind* kind) {
  return kind != nullptr &&
         (typeid(optimizer) == *kind->optimizer_type || typeid(optimizer) == typeid(FusedAdamW));
}

}  // namespace lockstep::detail
