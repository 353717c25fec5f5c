#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/device/streams.hpp>
#include <lockstep/detail/step/model_buffers.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/model_ref.hpp>
#include <lockstep/train/precision.hpp>

#include <c10/core/GradMode.h>
#include <torch/nn/module.h>

#include <utility>
#include <vector>

namespace lockstep::detail {

/// Puts models in evaluation mode with gradients off, and afterwards puts back everything that training
/// depends on: each submodule's own mode, the buffers and the default generators.
class EvaluationScope {
 public:
  EvaluationScope(const Group& group, const std::vector<ModelRef>& models, Precision precision)
      : generators_(generator_state(group.device())), autocast_(group.device(), precision) {
    for (const auto& model : models) {
      modes_.emplace_back(&*model, model->is_training());
      for (const auto& part : model->modules(false)) modes_.emplace_back(part.get(), part->is_training());
      buffers_.emplace_back(group, model, ModelBuffers::Use::evaluation).begin_pass();
    }
    for (const auto& model : models) model->eval();
  }
  EvaluationScope(const EvaluationScope&) = delete;
  EvaluationScope& operator=(const EvaluationScope&) = delete;
  ~EvaluationScope() {
    // Parents come first, so a child's own mode overrides its parent's.
    for (const auto& [module, training] : modes_) module->train(training);
    ignoring_device_errors([&] {
      for (auto& buffers : buffers_) buffers.put_back();
      restore_generator_state(generators_);
    });
  }

  void end_batch() {
    for (auto& buffers : buffers_) buffers.end_micro_batch(false);
  }

 private:
  GeneratorState generators_;
  std::vector<ModelBuffers> buffers_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
  at::NoGradGuard no_grad_;
  Autocast autocast_;
};

}  // namespace lockstep::detail
