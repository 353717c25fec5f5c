#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/train/detail/replicas.hpp>
#include <lockstep/train/model.hpp>

#include <torch/nn/module.h>

#include <cstdint>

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
  detail::require_equal_replicas(group, detail::unique_weights(*model));
}

}  // namespace lockstep
