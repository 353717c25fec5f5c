#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/train/loss_scaler.hpp>

#include <ATen/core/Tensor.h>
#include <fmt/ranges.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

/// Named values, totalled over all ranks and equal on each.
class Metrics {
 public:
  using Values = std::map<std::string, double, std::less<>>;

  Metrics() = default;
  explicit Metrics(Values values) : values_(std::move(values)) {}

  bool contains(std::string_view name) const { return values_.contains(name); }
  double operator[](std::string_view name) const;
  /// A vector metric, whose elements also stand alone as "name/0", "name/1" and so on.
  std::vector<double> vector(std::string_view name) const;

  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

 private:
  Values values_;
};

struct UpdateOptions {
  /// Gradients whose joint 2-norm is larger are scaled down to it.
  std::optional<double> max_grad_norm{};
  /// Updates in a row that are skipped for a non-finite loss or gradient before `NumericError` is thrown.
  /// In fp16 the loss scaler's floor decides instead.
  std::int64_t max_non_finite = 10;
  /// Used in fp16 only.
  LossScalerOptions loss_scaler{};
  /// The optimizers step fp32 copies of 16-bit parameters, so that small updates are not rounded away.
  bool master_weights = true;
};

/// What the updates of one model remember from step to step.
struct UpdateState {
  int version = 1;
  /// Losses are divided by this power of two before backward, so that an fp16 sum does not overflow.
  /// The value is set from the first step that has weight, and is 0 until then.
  double nominal_weight = 0;
  std::int64_t non_finite_in_a_row = 0;
  LossScaler::State scaler{};

  void fields(auto&& field) {
    field("version", version);
    field("nominal_weight", nominal_weight);
    field("non_finite_in_a_row", non_finite_in_a_row);
    field("scaler", scaler);
  }
  bool operator==(const UpdateState&) const = default;
};

/// Why an update did not happen.
enum class Skip {
  none,
  no_weight,        ///< The micro-batches' weights add up to 0.
  non_finite,       ///< The loss or a gradient is infinite or NaN. In fp16, an overflow.
  requested,        ///< Some rank called `skip_update`.
  backward_failed,  ///< A backward threw on some rank, which caught the exception and went on.
};

/// The outcome of an update, which is equal on every rank.
struct UpdateResult {
  Skip skip = Skip::none;
  double loss = 0;       ///< The sum of all losses over the sum of all weights.
  double weight = 0;     ///< The sum of all weights.
  double grad_norm = 0;  ///< The gradients' joint norm before clipping.
  double lr = 0;         ///< The first parameter group's rate for this update.
  Metrics metrics{};     ///< What was added since the previous update.

  bool applied() const { return skip == Skip::none; }
};

/// A plain number or a tensor of one element. One on a GPU stays there, so the host does not wait for it.
class Number {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  Number(T value) : value_(static_cast<double>(value)) {}

  Number(const at::Tensor& tensor);

  /// Defined when the value is on a GPU; `value()` is then 0.
  const at::Tensor& on_device() const { return on_device_; }
  double value() const { return value_; }

 private:
  double value_ = 0;
  at::Tensor on_device_;
};

/// How gradients travel. Under full determinism neither option changes a bit of the result.
struct ReductionOptions {
  /// Sends finished buckets while the last backward still runs. Needs one backward to reach a parameter
  /// once, which a backward started inside another (activation checkpointing) may not do.
  bool overlap = true;
  std::int64_t bucket_bytes = std::int64_t{16} << 20;
};

inline double Metrics::operator[](std::string_view name) const {
  if (const auto found = values_.find(name); found != values_.end()) return found->second;
  std::vector<std::string_view> names;
  for (const auto& entry : values_) names.push_back(entry.first);
  detail::fail("Metrics: nothing was added under \"{}\"; choose from {}", name, names);
}

namespace detail {

inline std::string element_name(std::string_view metric, std::int64_t index) {
  return fmt::format("{}/{}", metric, index);
}

}  // namespace detail

inline std::vector<double> Metrics::vector(std::string_view name) const {
  std::vector<double> elements{(*this)[detail::element_name(name, 0)]};
  for (std::int64_t index = 1; contains(detail::element_name(name, index)); ++index)
    elements.push_back((*this)[detail::element_name(name, index)]);
  return elements;
}

inline Number::Number(const at::Tensor& tensor) {
  detail::require(tensor.defined() && tensor.numel() == 1,
                  "a loss, weight or metric has {} elements; reduce it to one with sum() or mean(), or use "
                  "add_vector_mean or add_vector_sum",
                  tensor.defined() ? tensor.numel() : 0);
  if (tensor.is_cpu()) {
    value_ = tensor.item<double>();
  } else {
    on_device_ = tensor.detach().reshape({}).to(at::kDouble, false, true);
  }
}

/// What the micro-batches of all ranks have added and gathered. The same bits on every rank and any layout.
struct StepTotals {
  Metrics metrics{};
  /// By name: on the group's device, outside autograd, in the order of the micro-batches.
  std::map<std::string, at::Tensor, std::less<>> rows{};
};

/// Totals over the steps of an epoch so far, also across a resume. A step's value that is not finite is left
/// out.
struct EpochTotals {
  double loss = 0;    ///< The weighted mean of each step's first update. NaN while there is none.
  Metrics metrics{};  ///< Where a run has several models, also the loss of each, as "name/loss".
};

}  // namespace lockstep
