#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/mix.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/step/model_tensors.hpp>
#include <lockstep/train/model.hpp>
#include <lockstep/train/model_ref.hpp>

#include <torch/nn/module.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE std::uint64_t weights_digest(const torch::nn::Module& model) {
  std::uint64_t digest = 0;
  for (const auto& weight : detail::unique_weights(model)) {
    digest = detail::absorb(digest, detail::checksum_of(weight.tensor));
  }
  return digest;
}

LOCKSTEP_INLINE std::uint64_t weights_digest(const ModelRef& model) { return weights_digest(*model); }

LOCKSTEP_INLINE void check_replicas(const Group& group, const ModelRef& model) {
  if (group.size() == 1) return;
  const auto weights = detail::unique_weights(*model);
  std::vector<std::uint32_t> checksums;
  checksums.reserve(weights.size());
  for (const auto& weight : weights) checksums.push_back(detail::checksum_of(weight.tensor));

  const auto by_rank = group.all_gather(checksums);
  for (std::size_t index = 0; index < weights.size(); ++index) {
    for (std::size_t rank = 1; rank < by_rank.size(); ++rank) {
      detail::require<GroupError>(
          by_rank[rank].size() == by_rank[0].size() && by_rank[rank][index] == by_rank[0][index],
          "check_replicas: {} differs between rank 0 and rank {}; look for code that changes it on some "
          "ranks only or in forward, as Embedding's max_norm does, or for ranks on unlike hardware",
          weights[index].name, rank);
    }
  }
}

}  // namespace lockstep
