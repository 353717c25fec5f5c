#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/model/model_ref.hpp>

#include <torch/nn/module.h>

#include <cstdint>

namespace lockstep {

/// A 64-bit digest of the bytes of all parameters and buffers. It is for comparing runs, not for security.
std::uint64_t weights_digest(const torch::nn::Module& model);
std::uint64_t weights_digest(const ModelRef& model);

/// Collective. Throws `GroupError` on every rank, naming the first parameter or buffer that differs.
void check_replicas(const Group& group, const ModelRef& model);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/model_inl.hpp>
#endif
