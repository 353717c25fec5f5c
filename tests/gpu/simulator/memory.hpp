// A block of device memory owns a host storage. Its address is the host's with bit 62 set, which no process
// can map, so the host cannot read or write it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <string_view>

#include "gpu/simulator/timeline.hpp"

namespace simulator {

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

/// A new block on the device's current stream.
c10::DataPtr block_over(const c10::Storage& host, c10::Device device);
c10::Storage host_storage(const c10::Storage& storage);
bool lies_over(const c10::Storage& storage, const c10::Storage& host);

enum class Access { read, write };

/// Reports a fault if `work`, the latest of `clock` on `stream`, could overtake a conflicting access.
void note_access(const at::Tensor& tensor, Access access, const c10::Stream& stream, const Clock& clock,
                 std::string_view work);

/// Without this, a block must not be freed while a stream other than its own may be using it.
void record_stream(const c10::DataPtr& data, const c10::Stream& stream);

/// Has a fault of the host's on device memory reported as such.
void catch_host_accesses();

}  // namespace simulator
