#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Generator.h>
#include <c10/core/CPUAllocator.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "gpu/simulator/timeline.hpp"

namespace simulator {

/// Its state is a seed and an offset, as on a GPU. Setting either asks the device, and so can throw.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(std::uint64_t seed) override {
    throw_if_broken();
    state_ = {seed, 0};
  }
  void set_offset(std::uint64_t offset) override { state_.offset = offset; }
  std::uint64_t get_offset() const override { return state_.offset; }
  std::uint64_t current_seed() const override { return state_.seed; }

  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    throw_if_broken();
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    c10::Storage storage(c10::Storage::use_byte_size_t(), sizeof state_, c10::GetCPUAllocator());
    std::memcpy(storage.mutable_data(), &state_, sizeof state_);
    auto bytes = c10::make_intrusive<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU,
                                                      caffe2::TypeMeta::Make<std::uint8_t>());
    bytes->set_sizes_contiguous({sizeof state_});
    return bytes;
  }

  /// The CPU's generator keeps 32 bits of its seed, so the whole state is folded into those.
  at::Generator for_next_kernel() {
    const std::scoped_lock lock(mutex_);
    state_.offset += 4;
    auto key = state_.seed + 0x9e3779b97f4a7c15 * state_.offset;
    for (int round = 0; round < 3; ++round) key = (key ^ key >> 32) * 0xd6e8feb86659fd93;
    return at::detail::createCPUGenerator(key >> 32);
  }

 private:
  struct State {
    std::uint64_t seed;
    std::uint64_t offset;
  };

  Generator* clone_impl() const override {
    auto* copy = new Generator(device_);
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  struct Defaults {
    Defaults() {
      for (int device = 0; device < device_count(); ++device)
        all.push_back(at::make_generator<Generator>(device_at(static_cast<c10::DeviceIndex>(device))));
    }
    std::vector<at::Generator> all;
  };
  return immortal<Defaults>().all.at(device_at(index).index());
}

}  // namespace simulator
