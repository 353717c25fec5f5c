#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/model_ref.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

/// Collective. Small tensors travel together, as each call costs a round among all ranks.
inline void broadcast_weights(const Group& group, const std::vector<NamedTensor>& weights) {
  if (group.size() == 1) return;
  constexpr std::size_t batch_bytes = 8 << 20;
  std::vector<at::Tensor> batch;
  std::size_t bytes = 0;
  const auto send = [&] {
    const BufferCopy copy(batch, group.device());
    if (group.is_main()) copy_all(copy.views, batch);
    group.broadcast(copy.bytes);
    if (!group.is_main()) copy_all(batch, copy.views);
    batch.clear();
    bytes = 0;
  };
  for (const auto& [name, tensor] : weights) {
    if (tensor.layout() != at::kStrided || !tensor.is_contiguous() || tensor.nbytes() >= batch_bytes) {
      group.broadcast(tensor.detach());
      continue;
    }
    batch.push_back(tensor.detach());
    bytes += tensor.nbytes();
    if (bytes >= batch_bytes) send();
  }
  send();
}

/// Collective. `advice` ends the error's message.
inline void require_equal_replicas(const Group& group, const std::vector<NamedTensor>& weights,
                                   std::string_view advice = {}) {
  if (group.size() == 1) return;
  std::vector<std::uint32_t> checksums;
  checksums.reserve(weights.size());
  for (const auto& weight : weights) checksums.push_back(checksum_of(weight.tensor));

  const auto by_rank = group.all_gather(checksums);
  state_of(group).replicas_differ = std::ranges::count(by_rank, checksums) != group.size();
  for (std::size_t index = 0; index < weights.size(); ++index) {
    for (std::size_t rank = 1; rank < by_rank.size(); ++rank) {
      require<GroupError>(
          by_rank[rank].size() == by_rank[0].size() && by_rank[rank][index] == by_rank[0][index],
          "check_replicas: {} differs between rank 0 and rank {}; look for code that changes it on some "
          "ranks only or in forward, as Embedding's max_norm does, or for ranks on unlike hardware{}",
          weights[index].name, rank, advice);
    }
  }
}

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
  broadcast_weights(group, weights);
}

/// Most drift begins at once, so checks also come after 1, 2, 4 and so on of the `steps_here` that this
/// process took.
inline bool is_replica_check_due(std::int64_t period, std::int64_t step, std::int64_t steps_here) {
  return period > 0 && (step % period == 0 ||
                        (steps_here < period && std::has_single_bit(static_cast<std::uint64_t>(steps_here))));
}

}  // namespace lockstep::detail
