#pragma once

#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty_like.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Remembers the values of some tensors in bounded memory: as copies while there is room, and beyond that as
/// digests, which tell only whether they have changed. Version counters would not, since a write through
/// `data()` passes them by. Taking a mark never waits for a device.
class TensorMarks {
 public:
  explicit TensorMarks(std::size_t room_bytes) : room_bytes_(room_bytes) {}

  void take(const std::vector<NamedTensor>& tensors) {
    marks_.resize(tensors.size());
    std::vector<at::Tensor> copies, originals;
    std::map<at::ScalarType, std::vector<Mark*>> on_device;
    auto room = room_bytes_;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      auto& mark = marks_[index];
      const auto& tensor = tensors[index].tensor;
      if (!tensor.is_same(mark.live.tensor) || !mark.has_same_form())
        mark = {tensors[index], tensor.sizes().vec(), tensor.scalar_type()};
      if (tensor.layout() != at::kStrided) {
        mark.copy = tensor.detach().clone();
      } else if (room > 0 && tensor.nbytes() <= room) {
        room -= tensor.nbytes();
        if (!mark.copy.defined()) mark.copy = at::empty_like(tensor);
        copies.push_back(mark.copy);
        originals.push_back(tensor);
      } else {
        mark.copy.reset();
        mark.take_digest();
        if (has_norm(tensor)) on_device[tensor.scalar_type()].push_back(&mark);
      }
    }
    copy_all(copies, originals);
    for (const auto& [type, marks] : on_device) {
      std::vector<at::Tensor> alike;
      for (const auto* mark : marks) alike.push_back(mark->live.tensor);
      const auto norms = norms_of(alike);
      for (std::size_t index = 0; index < marks.size(); ++index) marks[index]->norm = norms[index];
    }
  }

  /// The name of a tensor whose values at the mark cannot be had again, if there is one.
  std::optional<std::string> find_lost() const {
    for (const auto& mark : marks_) {
      if (!mark.has_same_form() || (!mark.copy.defined() && !mark.has_same_digest())) return mark.live.name;
    }
    return std::nullopt;
  }

  /// A tensor with the values at the mark, unless those are lost.
  const at::Tensor& values(std::size_t index) const {
    return marks_[index].copy.defined() ? marks_[index].copy : marks_[index].live.tensor;
  }

  /// Exchanges the values of the tensors with those of their copies.
  void exchange() const {
    for (const auto& mark : marks_) {
      if (!mark.copy.defined()) continue;
      const auto present = mark.live.tensor.detach().clone();
      copy_into(mark.live.tensor.variable_data(), mark.copy);
      mark.copy.copy_(present);
    }
  }

  /// Of the values that are on the host.
  std::uint32_t checksum(std::uint32_t so_far) const {
    for (const auto& mark : marks_) {
      if (!mark.live.tensor.is_cpu() || mark.live.tensor.layout() != at::kStrided) continue;
      const auto digest = mark.copy.defined() ? digest_of(mark.copy) : mark.digest;
      so_far = crc32c(&digest, sizeof digest, so_far);
    }
    return so_far;
  }

 private:
  using Digest = std::array<std::uint32_t, 3>;

  struct Mark {
    NamedTensor live{};
    std::vector<std::int64_t> sizes{};
    at::ScalarType type{};
    at::Tensor copy{};
    std::int64_t version = -1;
    std::uint32_t sample = 0;
    Digest digest{};    ///< On the host.
    at::Tensor norm{};  ///< On a device, where it stands for a digest.

    bool has_same_form() const { return live.tensor.sizes() == sizes && live.tensor.scalar_type() == type; }

    /// A frozen table can take longer to read than a step does, so it keeps its digest until it looks
    /// changed. A stale digest can only make a tensor count as lost.
    void take_digest() {
      const auto& tensor = live.tensor;
      const bool has_new_version = std::exchange(version, version_of(tensor)) != version_of(tensor);
      if (!tensor.is_cpu()) return;
      const bool is_frozen =
          !tensor.requires_grad() && tensor.is_non_overlapping_and_dense() && tensor.nbytes() > 1 << 20;
      const auto earlier = std::exchange(sample, is_frozen ? sample_of(tensor) : 0);
      if (!is_frozen || has_new_version || sample != earlier) digest = digest_of(tensor);
    }

    bool has_same_digest() const {
      const auto& tensor = live.tensor;
      if (tensor.is_cpu()) return digest_of(tensor) == digest;
      return version_of(tensor) == version &&
             (!has_norm(tensor) || have_same_bits(norms_of({tensor})[0], norm));
    }
  };

  static Digest digest_of(const at::Tensor& tensor) {
    const auto dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.detach().contiguous();
    return crc32c_of_thirds(dense.const_data_ptr(), dense.nbytes());
  }

  static std::uint32_t sample_of(const at::Tensor& dense) {
    std::uint32_t crc = 0;
    for (std::size_t part = 0; part < 16; ++part)
      crc = crc32c(static_cast<const char*>(dense.const_data_ptr()) + part * (dense.nbytes() / 16), 64, crc);
    return crc;
  }

  static bool has_norm(const at::Tensor& tensor) {
    return !tensor.is_cpu() && tensor.is_floating_point() && tensor.element_size() > 1 && tensor.numel() > 0;
  }

  /// In double precision, a norm shows a change in the last bit of one value.
  static std::vector<at::Tensor> norms_of(const std::vector<at::Tensor>& tensors) {
    const at::NoGradGuard no_grad;
    return at::_foreach_norm(tensors, 1, at::kDouble);
  }

  std::size_t room_bytes_;
  std::vector<Mark> marks_;
};

}  // namespace lockstep::detail
