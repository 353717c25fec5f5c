#pragma once

#include <lockstep/train/model_ref.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <vector>

namespace lockstep::detail {

/// Calls `forward`, and drops what autograd saves in it. Backward gets that from a call of `again`.
void run_without_saving(const ModelRef& block, std::vector<at::Tensor> inputs, std::function<void()> again,
                        c10::function_ref<void()> forward);

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/recomputation_inl.hpp>
#endif
