#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/data/collate.hpp>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace lockstep {

enum class PadSide { right, left };

struct PadOptions {
  c10::Scalar value = 0;
  std::int64_t multiple_of = 1;  ///< The padded length is rounded up to this.
  PadSide side = PadSide::right;
};

struct Padded {
  at::Tensor values;   ///< [sequences, length, ...]
  at::Tensor mask;     ///< [sequences, length], bool: false at padding.
  at::Tensor lengths;  ///< [sequences], int64.

  void fields(auto&& field) {
    field("values", values);
    field("mask", mask);
    field("lengths", lengths);
  }
};

/// Stacks tensors that differ in their first dimension, padded to the longest.
Padded pad_sequences(const std::vector<at::Tensor>& sequences, const PadOptions& options = {});

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/loading/padding_inl.hpp>
#endif
