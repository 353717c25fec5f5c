// What a call of an operator would cost on CUDA.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "gpu/simulator/memory.hpp"

namespace simulator {

using Values = c10::ArrayRef<c10::IValue>;

inline bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

inline bool touches_no_data(std::string_view name) {
  return is_one_of(name, {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_nnz", "sparse_dim",
                          "dense_dim", "is_coalesced", "_coalesced_"});
}

/// CUDA batches a list only if all is of one type, and partners are dense with equal strides. A copy may
/// convert.
inline std::int64_t launches_of(std::string_view name, Values arguments) {
  if (!name.starts_with("_foreach_")) return 1;
  const auto first = arguments[0].toTensorVector();
  for (const auto& argument : arguments) {
    if (!argument.isTensorList()) continue;
    const auto list = argument.toTensorVector();
    for (std::size_t i = 0; i < list.size() && i < first.size(); ++i) {
      if (list[i].dtype() != (name == "_foreach_copy_" ? list : first)[0].dtype() || !list[i].is_cuda() ||
          !list[i].is_non_overlapping_and_dense() || list[i].strides() != first[i].strides())
        return std::ssize(first);
    }
  }
  return 1;
}

inline bool makes_host_wait(const c10::OperatorHandle& op, std::string_view name, Values arguments) {
  if (name == "copy_") {
    const auto& to = arguments[0].toTensor();
    if (to.is_cuda() == arguments[1].toTensor().is_cuda() || to.numel() == 0) return false;
    const bool non_blocking = arguments[2].toBool();
    return !non_blocking || (to.is_cpu() && !(to.has_storage() && is_pinned(to.storage().data())));
  }
  if (is_one_of(name, {"index", "_index_put_impl_"})) {
    return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
      return index.isTensor() && index.toTensor().defined() && index.toTensor().scalar_type() == at::kBool;
    });
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

}  // namespace simulator
