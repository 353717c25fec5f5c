#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/train/autocast.hpp>

#include <ATen/autocast_mode.h>
#include <c10/core/Device.h>

namespace lockstep {

LOCKSTEP_INLINE Autocast::Autocast(c10::Device device, Precision precision, WeightCache cache)
    : device_(device.type()), outer_(current()) {
  const auto reduced = precision == Precision::bf16 ? at::kBFloat16 : at::kHalf;
  const bool enabled = precision != Precision::fp32;
  apply({.enabled = enabled, .type = enabled ? reduced : outer_.type, .cache = cache == WeightCache::on});
}

LOCKSTEP_INLINE Autocast::Mode Autocast::current() const {
  return {at::autocast::is_autocast_enabled(device_), at::autocast::get_autocast_dtype(device_),
          at::autocast::is_autocast_cache_enabled()};
}

LOCKSTEP_INLINE void Autocast::apply(const Mode& mode) const {
  at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_, mode.enabled);
  at::autocast::set_autocast_dtype(device_, mode.type);
  at::autocast::set_autocast_cache_enabled(mode.cache);
}

}  // namespace lockstep
