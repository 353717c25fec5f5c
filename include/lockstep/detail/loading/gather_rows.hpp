#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace lockstep::detail {

/// index_select, but plain memory is copied directly, while the processor fetches a later row.
at::Tensor gather_rows(const at::Tensor& tensor, std::span<const std::int64_t> indices);

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/loading/gather_rows_inl.hpp>
#endif
