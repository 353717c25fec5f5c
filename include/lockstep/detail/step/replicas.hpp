#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/step/model_tensors.hpp>
#include <lockstep/detail/transport/agreement.hpp>
#include <lockstep/train/model_ref.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <cstdint>
#include <string>

namespace lockstep::detail {

/// Collective. Refuses models that differ in form, then gives every rank the main rank's values.
inline void make_replicas_equal(const Group& group, const std::string& name, const ModelRef& model) {
  const auto weights = unique_weights(*model);
  NamedTexts forms;
  for (const auto& [key, tensor] : weights) {
    require(tensor.device() == group.device(),
            "{}: {} is on {}, but this rank computes on {}; call model->to(group.device()) first", name, key,
            tensor.device().str(), group.device().str());
    forms.emplace_back(
        fmt::format("{}.{}", name, key),
        fmt::format("{} {} with strides {}{}", c10::toString(tensor.scalar_type()), tensor.sizes().vec(),
                    tensor.strides().vec(), tensor.requires_grad() ? "" : ", frozen"));
  }
  const auto& buffers = model.buffer_options();
  forms.emplace_back(name + " buffers",
                     fmt::format("constant {}, summed {}", buffers.constant, buffers.summed));
  require_agreement(group, forms);
  for (const auto& weight : weights) group.broadcast(weight.tensor.detach());
}

/// Most drift begins at once, so checks also come after 1, 2, 4 and so on of the `steps_here` that this
/// process took.
inline bool is_replica_check_due(std::int64_t period, std::int64_t step, std::int64_t steps_here) {
  return period > 0 && (step % period == 0 ||
                        (steps_here < period && std::has_single_bit(static_cast<std::uint64_t>(steps_here))));
}

}  // namespace lockstep::detail
