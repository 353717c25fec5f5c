#pragma once

#include <lockstep/lockstep.hpp>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace support {

inline lockstep::RunOptions quiet(lockstep::RunOptions options) {
  options.report.progress = false;
  return options;
}

inline std::vector<double> values_of(const at::Tensor& tensor) {
  const auto flat = tensor.detach().to(at::kCPU, at::kDouble).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

/// The numbers 0 to size - 1, so that a batch shows which samples it holds.
inline lockstep::InMemory<at::Tensor> numbers(std::int64_t size) {
  return lockstep::InMemory(torch::arange(size, torch::kFloat));
}

/// One weight, so that gradients can be worked out by hand.
struct OneWeight : torch::nn::Module {
  explicit OneWeight(c10::Device device) : weight(register_parameter("weight", torch::ones({}, device))) {}
  at::Tensor weight;
};

/// Makes the backward of `loss` throw, as when memory runs out.
inline void fail_in_backward(const at::Tensor& loss) {
  loss.register_hook([](const at::Tensor&) { throw InjectedFailure(); });
}

/// The result that all ranks of a job must share.
inline Json agreed(const std::vector<Json>& by_rank) {
  for (const auto& result : by_rank) REQUIRE(result == by_rank.front());
  return by_rank.front();
}

}  // namespace support
