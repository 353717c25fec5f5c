#pragma once

#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/python/detail/input_rules.hpp>
#include <lockstep/python/detail/package.hpp>
#include <lockstep/python/detail/unpacked_folder.hpp>

#include <ATen/DynamicLibrary.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fmt/format.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstddef>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// One graph of a package. It takes all weights and a batch, and returns the loss's outputs, then gradients,
/// then new values of buffers.
class CompiledGraph {
 public:
  InputRules rules;
  std::vector<std::string> outputs;    ///< Their names.
  std::vector<std::size_t> gradients;  ///< The weight that each gradient output belongs to.
  std::vector<std::size_t> buffers;    ///< The weight that each buffer output replaces.

  CompiledGraph(const Package& package, const std::string& name)
      : rules(package, name), device_(package.device()) {
    const auto& graph = package.description()["graphs"][name];
    std::map<std::string, std::size_t> indices;
    for (const auto& weight : package.description()["weights"])
      indices.emplace(weight["names"][0], indices.size());
    outputs = graph.value("output_names", std::vector<std::string>{"loss", "weight"});
    while (outputs.size() < graph["outputs"].get<std::size_t>())
      outputs.push_back(fmt::format("output{}", outputs.size()));
    for (const auto& weight : graph["gradients"]) gradients.push_back(indices.at(weight));
    for (const auto& weight : graph["buffers"]) buffers.push_back(indices.at(weight));
    try {
      // The code asks for this library with no run path, and a program on the CPU need not have linked it.
      const at::DynamicLibrary libtorch("libtorch.so", nullptr, /*leak_handle=*/true);
      // Any other runner waits for a GPU between calls.
      loader_.emplace(package.path(), name, /*run_single_threaded=*/true, 1, device_.index());
      folder_.claim();
    } catch (const std::exception& error) {
      fail<FileError>("CompiledModel: LibTorch cannot load the code in {}, which it unpacks into /tmp: {}",
                      package.path(), message_of(error));
    }
  }

  std::vector<at::Tensor> run(std::vector<at::Tensor> weights, at::TensorList batch) {
    rules.require_fit(batch);
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard as_compiled(c10::autocast_dispatch_keyset);
    const c10::DeviceGuard on_device(device_);
    auto inputs = std::move(weights);
    for (std::size_t index = 0; index < batch.size(); ++index)
      inputs.push_back(batch[index].to(rules.dtype(index)).resolve_conj().resolve_neg().contiguous());
    const std::scoped_lock lock(mutex_);
    try {
      return loader_->boxed_run(std::move(inputs));
    } catch (const std::exception& error) {
      fail(
          "CompiledModel: the graph failed, as it does when a token, label or position is out of range, or a "
          "check in the model fails; check the batch. LibTorch says: {}",
          message_of(error));
    }
  }

 private:
  c10::Device device_;
  std::mutex mutex_;
  UnpackedFolder folder_;
  std::optional<torch::inductor::AOTIModelPackageLoader> loader_;
};

}  // namespace lockstep::detail
