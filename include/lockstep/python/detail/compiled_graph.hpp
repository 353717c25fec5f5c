#pragma once

#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/python/detail/package.hpp>
#include <lockstep/python/detail/unpacked_folder.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/generic_math.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The batches that a compiled graph was made for. The graph checks nothing, and would misread any other.
class InputRules {
 public:
  InputRules(const Json& dtypes, const Json& graph, c10::Device device)
      : shapes_(graph["shapes"]), conditions_(graph["conditions"]), device_(device) {
    for (const auto& name : dtypes) dtypes_.push_back(dtype_named(name));
  }

  void require_fit(at::TensorList batch) const {
    require(batch.size() == dtypes_.size(),
            "CompiledModel: the batch has {} tensors; give {}, as in the example", batch.size(),
            dtypes_.size());
    for (std::size_t index = 0; index < batch.size(); ++index) require_form(index, batch[index]);
    for (const auto& condition : conditions_) {
      if (evaluate(condition["test"], batch) != 0) continue;
      std::vector<std::vector<std::int64_t>> shapes;
      for (const auto& input : batch) shapes.push_back(input.sizes().vec());
      fail(
          "CompiledModel: the inputs have the shapes {}, but the graph needs {}; change the batch, or export "
          "with "
          "an example like it",
          shapes, condition["text"].get<std::string>());
    }
  }

 private:
  void require_form(std::size_t index, const at::Tensor& input) const {
    if (input.device() != device_ || input.scalar_type() != dtypes_[index] ||
        input.layout() != at::kStrided) {
      fail("CompiledModel: input {} is {}{} on {}; give {} on {}", index,
           input.layout() == at::kStrided ? "" : "sparse ", name_of(input.scalar_type()),
           input.device().str(), name_of(dtypes_[index]), device_.str());
    }
    require<UsageError>(
        !input.requires_grad() || !at::GradMode::is_enabled(),
        "CompiledModel: input {} needs a gradient, which the graph does not compute; detach it, or "
        "export what made it as part of the model",
        index);
    const auto fits = [](std::int64_t size, const Json& wanted) {
      return wanted.is_null() || wanted == size;
    };
    if (std::ranges::equal(input.sizes(), shapes_[index], fits)) return;
    std::vector<std::string> wanted;
    for (const auto& size : shapes_[index]) wanted.push_back(size.is_null() ? "any" : size.dump());
    fail("CompiledModel: input {} has the shape {}; give [{}], or export with other sizes fixed", index,
         input.sizes().vec(), fmt::to_string(fmt::join(wanted, ", ")));
  }

  /// A number, `["size", input, axis]`, or a list of an operator and its operands. True is 1.
  static std::int64_t evaluate(const Json& tree, at::TensorList batch) {
    if (tree.is_number()) return tree.get<std::int64_t>();
    const std::string_view name = tree[0].get_ref<const std::string&>();
    if (name == "size") return batch[tree[1].get<std::size_t>()].size(tree[2].get<std::int64_t>());
    auto value = evaluate(tree[1], batch);
    for (std::size_t next = 2; next < tree.size(); ++next)
      value = apply(name, value, evaluate(tree[next], batch));
    return value;
  }

  static std::int64_t apply(std::string_view name, std::int64_t a, std::int64_t b) {
    const auto quotient = b == 0 ? 0 : c10::div_floor_integer(a, b);
    const std::pair<std::string_view, std::int64_t> results[] = {{"+", a + b},
                                                                 {"*", a * b},
                                                                 {"//", quotient},
                                                                 {"%", a - quotient * b},
                                                                 {"min", std::min(a, b)},
                                                                 {"max", std::max(a, b)},
                                                                 {"==", a == b},
                                                                 {"!=", a != b},
                                                                 {"<", a < b},
                                                                 {"<=", a <= b},
                                                                 {">", a > b},
                                                                 {">=", a >= b}};
    for (const auto& [known, result] : results) {
      if (known == name) return result;
    }
    fail<FileError>("CompiledModel: its file has the unknown operator {}; use the exporter of this release",
                    name);
  }

  std::vector<at::ScalarType> dtypes_;
  Json shapes_;
  Json conditions_;
  c10::Device device_;
};

/// One graph of a package. It takes all weights and a batch, and returns the loss's outputs, then gradients,
/// then new values of buffers.
class CompiledGraph {
 public:
  std::size_t outputs = 0;
  std::vector<std::size_t> gradients;  ///< The weight that each gradient output belongs to.
  std::vector<std::size_t> buffers;    ///< The weight that each buffer output replaces.

  CompiledGraph(const Package& package, const std::string& name)
      : device_(package.device()),
        rules_(package.description()["inputs"], package.description()["graphs"][name], device_) {
    const auto& graph = package.description()["graphs"][name];
    std::map<std::string, std::size_t> indices;
    for (const auto& weight : package.description()["weights"])
      indices.emplace(weight["names"][0], indices.size());
    outputs = graph["outputs"];
    for (const auto& weight : graph["gradients"]) gradients.push_back(indices.at(weight));
    for (const auto& weight : graph["buffers"]) buffers.push_back(indices.at(weight));
    try {
      // Any other runner waits for a GPU between calls.
      loader_.emplace(package.path(), name, /*run_single_threaded=*/true, 1, device_.index());
      folder_.claim();
    } catch (const std::exception& error) {
      fail<FileError>("CompiledModel: LibTorch cannot load the code in {}, which it unpacks into /tmp: {}",
                      package.path(), message_of(error));
    }
  }

  std::vector<at::Tensor> run(std::vector<at::Tensor> weights, at::TensorList batch) {
    rules_.require_fit(batch);
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard as_compiled(c10::autocast_dispatch_keyset);
    const c10::DeviceGuard on_device(device_);
    auto inputs = std::move(weights);
    for (const auto& input : batch) inputs.push_back(input.resolve_conj().resolve_neg().contiguous());
    const std::scoped_lock lock(mutex_);
    try {
      return loader_->boxed_run(std::move(inputs));

    } catch (const std::exception& error) {
      fail(
          "CompiledModel: the graph failed, as it does when a token, label or position is out of range; "
          "check the "
          "batch. LibTorch says: {}",
          message_of(error));
    }
  }

 private:
  c10::Device device_;
  InputRules rules_;
  std::mutex mutex_;
  UnpackedFolder folder_;
  std::optional<torch::inductor::AOTIModelPackageLoader> loader_;
};

}  // namespace lockstep::detail
