#pragma once

#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/python/detail/package.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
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
  InputRules(const Package& package, const std::string& name) : device_(package.device()) {
    const auto& graph = package.description()["graphs"][name];
    // The graphs of the loss share the package's inputs.
    const auto& own = graph.contains("inputs") ? graph : package.description();
    for (const auto& type : own["inputs"]) dtypes_.push_back(dtype_named(type));
    arguments_ = own["arguments"].get<std::vector<std::string>>();
    shapes_ = graph["shapes"];
    conditions_ = graph["conditions"];
  }

  at::ScalarType dtype(std::size_t index) const { return dtypes_[index]; }

  /// The tensors of `batch`, in the order of the graph's inputs.
  template <class... Batch>
  std::vector<at::Tensor> inputs_from(Batch... batch) const {
    std::vector<at::Tensor> inputs;
    (append(inputs, batch), ...);
    return inputs;
  }

  void require_fit(at::TensorList batch) const {
    require(batch.size() == dtypes_.size(),
            "CompiledModel: the batch has {} tensors; give {}, as in the example: {}", batch.size(),
            dtypes_.size(), arguments_);
    for (std::size_t index = 0; index < batch.size(); ++index) require_form(index, batch[index]);
    for (const auto& condition : conditions_) {
      if (evaluate(condition["test"], batch) != 0) continue;
      std::vector<std::vector<std::int64_t>> shapes;
      for (const auto& input : batch) shapes.push_back(input.sizes().vec());
      fail(
          "CompiledModel: the inputs have the shapes {}, but the graph needs {}; change the batch, or export "
          "with an example like it",
          shapes, condition["text"].get<std::string>());
    }
  }

 private:
  template <class Batch>
  void append(std::vector<at::Tensor>& inputs, Batch& batch) const {
    if constexpr (requires { std::string_view(batch.begin()->first); }) {
      std::vector<decltype(&*batch.begin())> entries;
      entries.reserve(batch.size());
      for (auto& entry : batch) entries.push_back(&entry);
      const auto place = [&](const auto* entry) { return place_of(entry->first); };
      const auto is_other = [&](const auto* entry) { return place(entry) == arguments_.size(); };
      // With every input at hand by name, the rest is not needed, as labels are not for a prediction.
      if (entries.size() ==
          dtypes_.size() + static_cast<std::size_t>(std::ranges::count_if(entries, is_other)))
        std::erase_if(entries, is_other);
      if (std::ranges::none_of(entries, is_other)) std::ranges::sort(entries, {}, place);
      for (auto* entry : entries) {
        require_place(entry->first, inputs.size());
        append(inputs, entry->second);
      }
    } else {
      for_each_tensor(batch, [&](const at::Tensor& tensor) { inputs.push_back(tensor); });
    }
  }

  /// The position of the argument with that name, or the number of arguments.
  std::size_t place_of(std::string_view name) const {
    return static_cast<std::size_t>(std::ranges::find(arguments_, name) - arguments_.begin());
  }

  /// A map's order is not the user's choice, and inputs of one shape and type would swap unnoticed.
  void require_place(std::string_view name, std::size_t place) const {
    if (place >= arguments_.size() || place_of(name) == place || place_of(name) == arguments_.size()) return;
    fail(
        "CompiledModel: the map's '{}' would be the argument '{}'; name its keys after the arguments, {}, or "
        "pass the tensors one by one",
        name, arguments_[place], arguments_);
  }

  /// A mask of bool, or narrower tokens, lose nothing as int64.
  static bool converts(at::ScalarType given, at::ScalarType wanted) {
    return given == wanted ||
           (wanted == at::kLong && given != at::kUInt64 && at::isIntegralType(given, /*includeBool=*/true));
  }

  void require_form(std::size_t index, const at::Tensor& input) const {
    if (input.device() != device_ || !converts(input.scalar_type(), dtypes_[index]) ||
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
  std::vector<std::string> arguments_;  ///< Python's names for the inputs, up to any `*batch`.
  Json shapes_;
  Json conditions_;
  c10::Device device_;
};

}  // namespace lockstep::detail
