#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/collate.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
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

inline Padded pad_sequences(const std::vector<at::Tensor>& sequences, const PadOptions& options) {
  detail::require(!sequences.empty(), "pad_sequences: there are no sequences; give 1 or more");
  detail::require(options.multiple_of >= 1, "pad_sequences: multiple_of is {}; give 1 or more",
                  options.multiple_of);
  // An empty sequence often has a default type, so the longest decides the batch's.
  const auto& longest = *std::max_element(sequences.begin(), sequences.end(),
                                          [](const auto& a, const auto& b) { return a.numel() < b.numel(); });
  const auto lengths = detail::column(sequences, [&](const at::Tensor& sequence) {
    if (sequence.dim() == 0 || longest.dim() == 0 || sequence.sizes().slice(1) != longest.sizes().slice(1)) {
      detail::fail("pad_sequences: sequences have shapes {} and {}; only a first dimension may differ",
                   c10::str(longest.sizes()), c10::str(sequence.sizes()));
    }
    return sequence.size(0);
  });

  const auto count = std::ssize(sequences);
  const auto length = detail::divide_up(longest.size(0), options.multiple_of) * options.multiple_of;
  auto shape = longest.sizes().vec();
  shape[0] = length;
  shape.insert(shape.begin(), count);
  Padded padded{.values = at::full(shape, options.value, longest.options()),
                .mask = at::zeros({count, length}, at::kBool),
                .lengths = detail::to_tensor(lengths)};
  std::int64_t row = 0;
  for (const auto& sequence : sequences) {
    const auto start = options.side == PadSide::left ? length - sequence.size(0) : 0;
    padded.values[row].narrow(0, start, sequence.size(0)).copy_(sequence);
    std::fill_n(padded.mask.data_ptr<bool>() + row * length + start, sequence.size(0), true);
    ++row;
  }
  return padded;
}

}  // namespace lockstep
