#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/json.hpp>
#include <lockstep/detail/python/package.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/generic_math.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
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

}  // namespace lockstep::detail
