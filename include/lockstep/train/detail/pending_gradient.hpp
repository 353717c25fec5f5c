#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/TensorImpl.h>

#include <cstdint>

namespace lockstep::detail {

/// Stands as a parameter's gradient from a backward until the reduction, while lockstep holds the real one.
/// Any arithmetic on it throws, where an absent gradient would be passed over. `zero_grad` can still remove
/// it.
class PendingGradient final : public c10::TensorImpl {
 public:
  PendingGradient()
      : TensorImpl(c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>(),
                   c10::Device(c10::kCPU)) {
    set_custom_sizes_strides(SizesStridesPolicy::CustomSizes);
  }

  static const at::Tensor& tensor() {
    static const at::Tensor pending = [] {
      const c10::InferenceMode outside_autograd;
      return at::Tensor(c10::make_intrusive<PendingGradient>());
    }();
    return pending;
  }

  static bool is(const at::Tensor& gradient) { return gradient.is_same(tensor()); }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& /*version*/,
                                                         bool /*may_change*/) const override {
    return tensor().getIntrusivePtr();
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& /*version*/,
                                                         bool /*may_change*/) const override {
    return tensor().getIntrusivePtr();
  }

 private:
  [[noreturn]] static void refuse() {
    fail<UsageError>(
        "a gradient is used before it is complete. To clip, set max_grad_norm; to read, change or apply "
        "gradients, call reduce() first. In place of loss.backward(), call backward_mean or backward_sum");
  }

  c10::IntArrayRef sizes_custom() const override { refuse(); }
  c10::IntArrayRef strides_custom() const override { refuse(); }
  c10::SymIntArrayRef sym_sizes_custom() const override { refuse(); }
  std::int64_t dim_custom() const override { refuse(); }
  std::int64_t numel_custom() const override { refuse(); }
  c10::SymInt sym_numel_custom() const override { refuse(); }
};

}  // namespace lockstep::detail
