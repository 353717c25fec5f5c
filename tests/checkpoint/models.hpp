#pragma once

#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/checkpoint/weights.hpp>
#include <lockstep/model/detail/modules.hpp>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace checkpoint_models {
using namespace lockstep;
namespace fs = std::filesystem;

/// Has buffers, an undefined parameter, a tied one, a transposed one and one that never gets a gradient.
struct Net : torch::nn::Module {
  explicit Net(std::uint64_t seed, std::int64_t width = 4) {
    torch::manual_seed(seed);
    first = register_module("first", torch::nn::Linear(torch::nn::LinearOptions(3, width).bias(false)));
    norm = register_module("norm", torch::nn::BatchNorm1d(width));
    tied = register_parameter("tied", first->weight);
    turned = register_parameter("turned", torch::randn({2, 3}).t());
    unused = register_parameter("unused", torch::randn({2}));
    to(support::device());
  }

  /// The tied one is listed once.
  std::vector<at::Tensor> trained() const {
    return {first->weight, norm->weight, norm->bias, turned, unused};
  }

  void train_steps(torch::optim::Optimizer& optimizer, int count) {
    for (int i = 0; i < count; ++i) {
      optimizer.zero_grad();
      const auto input = torch::arange(15., support::device()).view({5, 3}).sin();
      (norm(first(input)).tanh().mm(tied).mm(turned) - 1).square().mean().backward();
      optimizer.step();
    }
  }

  torch::nn::Linear first{nullptr};
  torch::nn::BatchNorm1d norm{nullptr};
  at::Tensor tied, turned, unused;
};

inline std::uint32_t digest(const torch::nn::Module& module) {
  lockstep::detail::FileChecksum checksum;
  lockstep::detail::stream_safetensors({lockstep::detail::state_dict(module)}, "digest",
                                       [&](const void* data, std::size_t size) { checksum.add(data, size); });
  return checksum.crc;
}

inline Checkpointer checkpointer(const fs::path& directory, std::vector<std::string> allow_changes = {}) {
  return {Group::single(support::device()),
          {.directory = directory, .allow_changes = std::move(allow_changes)}};
}

inline Checkpointer checkpointer(const fs::path& directory, Net& net, const Optimizers& optimizers) {
  auto checkpoints = checkpointer(directory);
  checkpoints.add("net", net);
  checkpoints.add("optimizer", net, optimizers);
  return checkpoints;
}

/// Refuses a state above its limit, after it has taken it.
struct Counter {
  std::int64_t count = 0;
  std::int64_t limit = 100;

  std::int64_t state() const { return count; }
  void restore(std::int64_t saved) {
    count = saved;
    if (count > limit) throw std::runtime_error("over the limit");
  }
};

}  // namespace checkpoint_models
