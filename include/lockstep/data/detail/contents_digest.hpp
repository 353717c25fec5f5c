#pragma once

#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/data/detail/contents.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

namespace lockstep::detail {

/// Makes the DataContents of tensors, in their order. The result is stored in checkpoints, and never changes.
class ContentsDigest {
 public:
  const DataContents& contents() const { return contents_; }

  void add(at::Tensor tensor) {
    tensor = tensor.detach();
    for (const auto size : tensor.sizes()) add_word(static_cast<std::uint64_t>(size), /*exact=*/true);
    if (tensor.layout() != at::kStrided) {
      const auto sparse = tensor.to_sparse().coalesce();
      add(sparse.indices());
      return add(sparse.values());
    }
    if (tensor.is_quantized()) tensor = tensor.int_repr();
    if (tensor.is_complex()) tensor = at::view_as_real(tensor.resolve_conj());
    if (tensor.numel() == 0) return;
    if (tensor.dim() == 0) tensor = tensor.unsqueeze(0);
    if (tensor.stride(0) == 0) tensor = tensor.narrow(0, 0, 1);

    const auto rows = tensor.size(0);
    const auto piece_rows =
        std::max<std::int64_t>(piece_bytes / (tensor.numel() / rows * tensor.element_size()), 1);
    const auto stride = piece_rows * divide_up(divide_up(rows, piece_rows), most_pieces);
    const auto step = tensor.numel() / (stride / piece_rows) / most_projected | 1;
    for (std::int64_t first = 0; first < rows; first += stride) {
      const auto piece = tensor.slice(0, first, first + piece_rows).cpu().resolve_neg().contiguous();
      for (const auto crc : crc32c_of_thirds(piece.const_data_ptr(), piece.nbytes()))
        add_word(crc, !piece.is_floating_point());
      if (piece.is_floating_point()) project(piece.view(-1).slice(0, 0, piece.numel(), step));
    }
  }

 private:
  // Of a tensor above 4 GiB, only evenly spaced pieces are read.
  static constexpr std::int64_t piece_bytes = 4 << 20;
  static constexpr std::int64_t most_pieces = 1024;
  static constexpr std::int64_t most_projected = 1 << 18;

  void add_word(std::uint64_t word, bool exact) {
    contents_.checksum = absorb(contents_.checksum, word);
    if (exact) contents_.exact_checksum = absorb(contents_.exact_checksum, word);
  }

  void project(const at::Tensor& values) {
    const double tolerance = values.element_size() >= 4 ? 1e-5 : 2e-3;
    const auto wide = values.to(at::kDouble).contiguous();
    for (const double value : std::span(wide.const_data_ptr<double>(), wide.numel())) {
      const double weight = static_cast<double>(mix(counter_ += golden_gamma) >> 11) * 0x1p-52 - 1;
      if (!(std::abs(value) < 1e100)) continue;
      contents_.projection += weight * value;
      contents_.squared_tolerance += tolerance * value * tolerance * value;
    }
  }

  DataContents contents_;
  std::uint64_t counter_ = 0;
};

}  // namespace lockstep::detail
