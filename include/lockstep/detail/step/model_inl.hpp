#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/mix.hpp>
#include <lockstep/detail/step/model_tensors.hpp>
#include <lockstep/detail/step/replicas.hpp>
#include <lockstep/train/model.hpp>
#include <lockstep/train/model_ref.hpp>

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
  detail::require_equal_replicas(group, model);
}

}  // namespace lockstep
