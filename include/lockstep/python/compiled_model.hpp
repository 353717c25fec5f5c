// Opt-in: not part of lockstep.hpp.
#pragma once

#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/python/detail/compiled_graph.hpp>
#include <lockstep/python/detail/package.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/detail/known_gradients.hpp>

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/Device.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// The two arguments of `backward_mean`.
struct WeightedLoss {
  at::Tensor mean;
  at::Tensor weight;
};

/// A model that `lockstep_export.export` wrote, as a module with Python's names for its weights. `train()`
/// and `eval()` choose between the two graphs of the loss. The file holds native code, which loading runs.
class CompiledModel : public detail::MirrorModule {
 public:
  /// Throws unless the file is undamaged, and was made for this LibTorch, this CPU and such a device.
  explicit CompiledModel(const std::filesystem::path& path, c10::Device device = c10::kCPU)
      : CompiledModel(detail::Package(path, at::empty({0}, device).device())) {}

  /// `batch` is the tensors that the Python loss takes: one by one, or in a pair, tuple, vector, map or
  /// struct with fields(). A map's keys may be the names of the loss's arguments. In training mode this
  /// computes the gradients too, and keeps them for the loss's backward.
  template <class... Batch>
  WeightedLoss loss(const Batch&... batch) {
    auto outputs = forward(batch...);
    return {std::move(outputs[0]), std::move(outputs[1])};
  }

  /// All that the Python loss returns. Only the first, the mean loss, has gradients.
  template <class... Batch>
  std::vector<at::Tensor> forward(const Batch&... batch) {
    return run(training_.rules.inputs_from(batch...));
  }

  /// The same by name: "loss", "weight", and Python's names for the rest.
  template <class... Batch>
  NamedTensors outputs(const Batch&... batch) {
    return named(is_training() ? training_ : evaluation_, forward(batch...));
  }

  /// What the Python `predict` returns, by name. It runs as in eval mode, and changes no buffer.
  template <class... Batch>
  NamedTensors predict(const Batch&... batch) {
    if (!prediction_)
      detail::fail<UsageError>("CompiledModel: the file has no prediction graph; export it with predict=");
    return named(*prediction_, prediction_->run(checked_weights(), prediction_->rules.inputs_from(batch...)));
  }

  /// The precision that the model was exported with.
  Precision precision() const { return precision_; }

  /// Shows a digest of the training graph, so that a resume notices another graph.
  void pretty_print(std::ostream& stream) const override { stream << "CompiledModel(" << digest_ << ')'; }

 private:
  struct Weight {
    std::string name;
    at::Tensor tensor;
    std::vector<std::int64_t> shape;
    at::ScalarType type;
    bool trainable;
  };

  explicit CompiledModel(detail::Package package)
      : MirrorModule("CompiledModel"),
        device_(package.device()),
        precision_(package.description()["autocast"] == "bfloat16" ? Precision::bf16 : Precision::fp32),
        digest_(package.description()["graphs"]["training"]["digest"]),
        training_(package, "training"),
        evaluation_(package, "evaluation") {
    if (package.description()["graphs"].contains("prediction")) prediction_.emplace(package, "prediction");
    for (const auto& form : package.description()["weights"])
      add_weight(form, package.weight(weights_.size()).to(device_));
  }

  void add_weight(const detail::Json& form, const at::Tensor& tensor) {
    const auto names = form["names"].get<std::vector<std::string>>();
    if (form["parameter"]) {
      mirror_parameter(names[0], tensor, form["trainable"]);
    } else {
      mirror_buffer(names[0], tensor);
      const auto changes = [&](const auto& graph) {
        return std::ranges::count(graph.buffers, weights_.size()) > 0;
      };
      if (!changes(training_) && !changes(evaluation_)) notes().constant.insert(names[0]);
    }
    for (const auto& name : names) {
      if (name != names[0]) notes().aliases[name] = names[0];
      if (!form["persistent"]) notes().not_persistent.insert(name);
    }
    weights_.push_back({names[0], tensor, tensor.sizes().vec(), tensor.scalar_type(), form["trainable"]});
  }

  static NamedTensors named(const detail::CompiledGraph& graph, const std::vector<at::Tensor>& results) {
    NamedTensors outputs;
    for (const auto& name : graph.outputs) outputs.emplace(name, results[outputs.size()]);
    return outputs;
  }

  std::vector<at::Tensor> checked_weights() const {
    require_as_exported();
    std::vector<at::Tensor> weights;
    weights.reserve(weights_.size());
    for (const auto& weight : weights_) weights.push_back(checked(weight));
    return weights;
  }

  std::vector<at::Tensor> run(at::TensorList batch) {
    auto& graph = is_training() ? training_ : evaluation_;
    auto results = graph.run(checked_weights(), batch);

    auto next = results.begin() + std::ssize(graph.outputs);
    std::vector<at::Tensor> parameters, gradients, buffers;
    for (const auto index : training_.gradients) {
      auto gradient = is_training() ? std::move(*next++) : at::Tensor();
      if (!weights_[index].tensor.requires_grad()) continue;
      parameters.push_back(weights_[index].tensor);
      if (is_training()) gradients.push_back(std::move(gradient));
    }
    buffers.reserve(graph.buffers.size());
    for (const auto index : graph.buffers) buffers.push_back(weights_[index].tensor);
    detail::copy_all(buffers, {next, results.end()});
    results.resize(graph.outputs.size());
    if (at::GradMode::is_enabled() && !parameters.empty()) {
      detail::KnownGradients::attach(
          results[0], std::move(parameters), std::move(gradients),
          is_training()
              ? "backward was called twice for one loss; compute the loss again"
              : "the loss is from eval() mode, whose graph has no gradients; call train(), or export a "
                "model without dropout");
    }
    return results;
  }

  /// Modes and precision are compiled in.
  void require_as_exported() const {
    for (const auto& [name, part] : parts()) {
      detail::require<UsageError>(
          part->is_training() == is_training(),
          "CompiledModel: {} has a mode of its own, which would change nothing; set it in "
          "Python, before the export",
          name);
    }
    if (!at::autocast::is_autocast_enabled(device_.type())) return;
    const auto type = at::autocast::get_autocast_dtype(device_.type());
    if (type == at::kBFloat16 && precision_ == Precision::bf16) return;
    detail::fail("CompiledModel: the precision is {}, but the model was exported {} autocast; {}",
                 detail::name_of(type), precision_ == Precision::bf16 ? "with bfloat16" : "without",
                 type == at::kBFloat16 ? "export it with autocast=torch.bfloat16" : "use fp32 or bf16");
  }

  const at::Tensor& checked(const Weight& weight) const {
    const auto& tensor = weight.tensor;
    if (tensor.device() != device_ || tensor.scalar_type() != weight.type || tensor.sizes() != weight.shape ||
        !tensor.is_contiguous()) {
      detail::fail<UsageError>(
          "CompiledModel: {} is no longer contiguous {} {} on {}, as the graph needs; convert the model in "
          "Python, before the export",
          weight.name, detail::name_of(weight.type), weight.shape, device_.str());
    }
    detail::require<UsageError>(
        weight.trainable || !tensor.requires_grad(),
        "CompiledModel: {} was frozen at the export, so the graph has no gradient for it; "
        "export it thawed, and freeze it in C++ for as long as you like",
        weight.name);
    return tensor;
  }

  c10::Device device_;
  Precision precision_;
  std::string digest_;
  detail::CompiledGraph training_;
  detail::CompiledGraph evaluation_;
  std::optional<detail::CompiledGraph> prediction_;
  std::vector<Weight> weights_;
};

}  // namespace lockstep
