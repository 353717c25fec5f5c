#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <string_view>

namespace lockstep {

/// The type that matrix products and convolutions compute in. Parameters stay as they are.
enum class Precision { fp32, bf16, fp16 };

constexpr std::string_view to_string(Precision precision) {
  return precision == Precision::fp32 ? "fp32" : precision == Precision::bf16 ? "bf16" : "fp16";
}

/// Whether a weight that is used twice in one scope is cast twice.
enum class WeightCache {
  off,  ///< Always right, and free when a forward pass uses each weight once.
  on,   ///< Saves casts in an unrolled cell. The scope must hold one forward pass and no update.
};

/// Mixed precision on this thread, until the end of the scope. Scopes nest, and `fp32` switches it off.
/// No cast weight outlives a scope, so a forward pass never sees the weights from before an update.
class Autocast {
 public:
  [[nodiscard]] Autocast(c10::Device device, Precision precision, WeightCache cache = WeightCache::off);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() { apply(outer_); }

 private:
  struct Mode {
    bool enabled;
    at::ScalarType type;
    bool cache;
  };

  Mode current() const;
  void apply(const Mode& mode) const;

  c10::DeviceType device_;
  Mode outer_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/autocast_inl.hpp>
#endif
