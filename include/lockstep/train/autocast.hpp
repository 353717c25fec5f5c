#pragma once

#include <lockstep/train/precision.hpp>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace lockstep {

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
#include <lockstep/detail/step/autocast_inl.hpp>
#endif
