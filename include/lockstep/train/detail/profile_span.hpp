#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/csrc/autograd/record_function_ops.h>

#include <string>
#include <string_view>

namespace lockstep::detail {

/// Names a span of time for LibTorch's profiler. Does nothing unless that is on.
class ProfileSpan {
 public:
  ProfileSpan() = default;
  explicit ProfileSpan(std::string_view phase, std::string_view prefix = "lockstep::") {
    // LibTorch makes the record itself, since the type's members depend on NDEBUG.
    if (at::hasCallbacks())
      record_ = torch::autograd::profiler::record_function_enter_new(std::string(prefix).append(phase));
  }

  void end() { record_.reset(); }

 private:
  c10::intrusive_ptr<torch::CustomClassHolder> record_;
};

}  // namespace lockstep::detail
