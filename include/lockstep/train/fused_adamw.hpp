#pragma once

#include <lockstep/core/error.hpp>

#include <ATen/core/Tensor.h>
#include <torch/optim/adamw.h>
#include <torch/optim/optimizer.h>

#include <vector>

namespace lockstep {
namespace detail {

class AdamWBatch;

}  // namespace detail

/// AdamW on LibTorch's fused kernel, as Python's `AdamW(fused=True)`. Its options and state are those of
/// `torch::optim::AdamW`, and it keeps no other, so whatever schedules or saves that class works here too.
class FusedAdamW : public torch::optim::AdamW {
 public:
  /// A group that has options keeps exactly those; one that has none takes `defaults`.
  explicit FusedAdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                      const torch::optim::AdamWOptions& defaults = {});

  explicit FusedAdamW(std::vector<at::Tensor> parameters, const torch::optim::AdamWOptions& defaults = {});

  /// Unlike the base class's, this lists a tied parameter once, and never takes an option that happens to
  /// equal its default for one that was left unset.
  void add_param_group(const torch::optim::OptimizerParamGroup& group);

  /// A parameter with no gradient stays as it is, and so does its state. Never waits for the device.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// Replaces the whole state, where the base class keeps what the archive lacks.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  static const torch::optim::AdamWOptions& as_adamw(const torch::optim::OptimizerOptions& options);

  /// The batches are made anew for each step, as anyone may replace the state. Any error comes before the
  /// first update.
  std::vector<detail::AdamWBatch> batches();
};

/// Groups for "no decay on biases and norms": parameters of two or more dimensions take `options`, and the
/// rest take them without weight decay. A group that would be empty is left out.
std::vector<torch::optim::OptimizerParamGroup> weight_decay_groups(const std::vector<at::Tensor>& parameters,
                                                                   const torch::optim::AdamWOptions& options);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/fused_adamw_inl.hpp>
#endif
