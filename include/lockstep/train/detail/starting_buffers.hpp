#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/train/detail/buffer_kinds.hpp>

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace lockstep::detail {

/// A model's buffers as a pass found them, to be put back after each micro-batch.
class StartingBuffers {
 public:
  StartingBuffers(const ModelRef& model, c10::Device device, bool check_values)
      : device_(device),
        kinds_(model),
        constant_(kinds_.constant, check_values),
        is_versioned_(kinds_.changing.size()) {
    for (const auto& buffer : kinds_.changing) live_.push_back(buffer.tensor);
  }

  const BufferKinds& kinds() const { return kinds_; }
  const std::vector<at::Tensor>& live() const { return live_; }
  const std::vector<at::Tensor>& values() const { return start_.views; }
  bool fits() const { return start_.first_misfit(live_) == live_.size(); }

  /// Makes room for the buffers' present forms, with zeros.
  void refit() { start_ = BufferCopy(live_, device_); }

  void note() {
    constant_.begin_pass();
    if (!fits()) refit();
    copy_all(start_.views, live_);
    note_versions();
  }

  /// The buffers that differ from their start. On a device, where a look would make the host wait, those that
  /// may.
  std::vector<std::size_t> changed() {
    // BatchNorm's kernel changes no version.
    constexpr std::size_t small_bytes = 1 << 20;
    versions_.resize(live_.size());
    std::vector<std::size_t> indices;
    for (std::size_t index = 0; index < live_.size(); ++index) {
      const auto& live = live_[index];
      const bool has_new_version = version_of(live) != versions_[index];
      if (live.is_cpu() ? have_same_bits(live, start_.views[index])
                        : !has_new_version && live.nbytes() > small_bytes)
        continue;
      if (has_new_version) is_versioned_[index] = true;
      indices.push_back(index);
    }
    return indices;
  }

  /// On a device, a change is looked for only where a version has changed.
  bool differs(std::size_t index, const at::Tensor& values) const {
    const auto& live = live_[index];
    return (live.is_cpu() || version_of(live) != versions_[index]) && !have_same_bits(live, values);
  }

  void require_sound_forward() {
    constant_.end_micro_batch();
    require_same_form("forward");
  }

  void require_same_form(const char* culprit) const {
    if (const auto index = start_.first_misfit(live_); index < live_.size()) {
      fail<UsageError>(
          "lockstep: {} changed the shape or type of the buffer {}; run one forward before training, so that "
          "it has its final form",
          culprit, kinds_.changing[index].name);
    }
  }

  void put_back() {
    if (fits()) write(changed(), start_.views);
  }

  /// A buffer gets a new version only if forward gives it one, since a graph that is still needed may hold
  /// it.
  void write(const std::vector<std::size_t>& indices, const std::vector<at::Tensor>& values) {
    std::vector<at::Tensor> to, from;
    for (const auto index : indices) {
      to.push_back(is_versioned_[index] ? live_[index] : live_[index].variable_data());
      from.push_back(values[index]);
    }
    copy_all(to, from);
    note_versions();
  }

 private:
  void note_versions() {
    versions_.resize(live_.size());
    std::ranges::transform(live_, versions_.begin(), version_of);
  }

  c10::Device device_;
  BufferKinds kinds_;
  ConstantBuffers constant_;
  std::vector<at::Tensor> live_;
  std::vector<std::int64_t> versions_;  ///< Those of `live_` when this object last read or wrote it.
  std::vector<bool> is_versioned_;
  BufferCopy start_;
};

}  // namespace lockstep::detail
