#pragma once

#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/loading/transfer.hpp>

#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep::detail {

LOCKSTEP_INLINE Transfer::Transfer(c10::Device device) : device_(device) {
  if (!device.is_cpu()) stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

LOCKSTEP_INLINE void Transfer::follow_current_stream() const {
  if (!stream_) return;
  c10::Event written(device_.type());
  written.record(current_stream());
  written.block(*stream_);
}

LOCKSTEP_INLINE c10::Stream Transfer::current_stream() const {
  return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
}

}  // namespace lockstep::detail
