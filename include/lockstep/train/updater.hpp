#pragma once

#include <lockstep/train/autocast.hpp>
#include <lockstep/train/model.hpp>
#include <lockstep/train/optimizers.hpp>
#include <lockstep/train/reducer.hpp>
#include <lockstep/train/tally.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/ops/scalar_tensor.h>
#include <torch/optim/lbfgs.h>

#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// One model's way from losses to new weights: backward, reduction, scaling, clipping, optimizer.
class Updater {
 public:
  struct State {
    int version = 1;
    /// Losses are divided by this power of two before backward, so that an fp16 sum does not overflow.
    /// It is set from the first step that has weight, and is 0 until then.
    double nominal_weight = 0;
    std::int64_t non_finite_in_a_row = 0;
    LossScaler::State scaler{};

    void fields(auto&& field) {
      field("version", version);
      field("nominal_weight", nominal_weight);
      field("non_finite_in_a_row", non_finite_in_a_row);
      field("scaler", scaler);
    }
  };

  /// What a run decides for all its models.
  struct Setting {
    Precision precision;
    bool exact;
    ReductionOptions reduction;
    double expected_weight;  ///< Of a micro-batch, until one has been seen.
  };

  Updater(Group group, std::string name, ModelRef model, Optimizers optimizers, const UpdateOptions& options,
          const Setting& setting)
      : group_(std::move(group)),
        name_(std::move(name)),
        parameters_(distinct(model->named_parameters())),
        optimizers_(std::move(optimizers)),
        options_(options),
        setting_(setting),
        scaler_(options.loss_scaler) {
    require(options.max_grad_norm.value_or(1) > 0,
            "{}: max_grad_norm is {}; give a positive number, or leave it out for no clipping", name_,
            options.max_grad_norm.value_or(1));
    require(options.max_non_finite >= 0, "{}: max_non_finite is {}; give 0 or more", name_,
            options.max_non_finite);
    check_optimizers();
    drop_gradients();
  }

  /// For one model among several: its backward leaves the others' gradients alone, and its buckets wait for
  /// its update, the only order that ranks with and without micro-batches are sure to share.
  void isolate() {
    isolated_ = true;
    setting_.reduction.overlap = false;
  }

  double loss_scale() const { return setting_.precision == Precision::fp16 ? scaler_.scale() : 1; }
  bool is_open() const { return open_; }

  void backward(std::int64_t micro_batch, std::int64_t micro_batches, Form form, const at::Tensor& loss,
                const Number& weight) {
    losses_.push_back({micro_batch, form, loss, weight});
    require<UsageError>(loss.requires_grad(),
                        "{}: the loss does not depend on any parameter that needs a gradient; look for "
                        "detach() or a NoGradGuard",
                        name_);
    open(micro_batches);
    require_no_stray_gradient();
    const auto& device_weight = weight.on_device();
    if (!device_weight.defined() && weight.value() == 0) return;

    const auto wide_loss = loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat));
    const double unit = loss_scale() / nominal_weight();
    const auto seed = form == Form::weighted_sum ? at::scalar_tensor(unit, wide_loss.options())
                      : device_weight.defined()
                          ? (device_weight * unit).to(wide_loss.options())
                          : at::scalar_tensor(unit * weight.value(), wide_loss.options());
    const auto inputs =
        isolated_ ? std::optional<at::TensorList>(reducer_->stack().parameters()) : std::nullopt;
    reducer_->add(
        micro_batch,
        [&] { wide_loss.backward(loss.dim() == 0 ? seed : seed.view(loss.sizes()), {}, false, inputs); },
        device_weight.defined() ? device_weight == 0 : at::Tensor());
  }

  /// Collective. Sends the gradients, and returns the flags to send with `tally`, which gets the losses.
  std::vector<bool> start_reduction(std::int64_t micro_batches, Tally& tally) {
    open(micro_batches);
    require_no_stray_gradient();
    reducer_->start_exchange();
    for (auto& [micro_batch, form, loss, weight] : losses_)
      tally.add(loss_name, micro_batch, form, loss, weight);
    return reducer_->used();
  }

  /// Collective. Returns the squared norm of the sum, on the device.
  at::Tensor finish_reduction() {
    reducer_->finish_exchange();
    return reducer_->stack().squared_norm();
  }

  /// Takes the losses out of the finished tally, whose passenger is the squared norm, and gives each
  /// parameter that some rank used its gradient. Those gradients are not yet scaled.
  UpdateResult judge(Tally::Result& tallied) {
    const auto total = tallied.totals[std::string(loss_name)];
    tallied.totals.erase(std::string(loss_name));
    const auto& stack = reducer_->stack();
    for (std::size_t index = 0; index < stack.parameters().size(); ++index) {
      if (tallied.flags[index]) stack.parameters()[index].mutable_grad() = stack.sum(index);
    }
    if (total.weight == 0) return {.skip = Skip::no_weight};

    factor_ = nominal_weight() / (loss_scale() * total.weight);
    if (nominal_weight_ == 0)
      nominal_weight_ = power_of_two_in(total.weight / static_cast<double>(micro_batches_));
    UpdateResult result{.loss = total.value(), .weight = total.weight};
    set_norm(result, tallied.passenger);
    return result;
  }

  /// Scales the gradients now, for a user who wants to see them.
  void unscale() { reducer_->stack().scale(std::exchange(factor_, 1.0)); }

  /// The squared norm again, after the user may have changed, replaced or removed gradients.
  at::Tensor measure_again() {
    const at::NoGradGuard no_grad;
    auto& stack = reducer_->stack();
    for (std::size_t index = 0; index < stack.parameters().size(); ++index) {
      auto& gradient = stack.parameters()[index].mutable_grad();
      if (gradient.is_same(stack.sum(index))) continue;
      stack.push(index, gradient, 0, 0);
      if (gradient.defined()) gradient = stack.sum(index);
    }
    return stack.squared_norm();
  }

  void set_norm(UpdateResult& result, double squared_norm) const {
    result.grad_norm = std::sqrt(squared_norm) * factor_;
    if (!std::isfinite(result.loss) || !std::isfinite(result.grad_norm)) result.skip = Skip::non_finite;
  }

  /// Clips and steps the optimizers, unless the result says to skip.
  void apply(const UpdateResult& result) {
    if (result.applied()) {
      // The small term is that of LibTorch's clip_grad_norm_.
      const double clip =
          std::min(1.0, options_.max_grad_norm.value_or(INFINITY) / (result.grad_norm + 1e-6));
      reducer_->stack().scale(factor_ * clip);
      for (auto* optimizer : optimizers_) optimizer->step();
    }
    abandon();
    if (result.applied() || result.skip == Skip::non_finite) count_non_finite(result);
  }

  /// Forgets the step's gradients.
  void abandon() {
    drop_gradients();
    losses_.clear();
    factor_ = 1;
    open_ = false;
  }

  State state() const {
    return {.nominal_weight = nominal_weight_,
            .non_finite_in_a_row = non_finite_in_a_row_,
            .scaler = scaler_.state()};
  }

  void restore(const State& state) {
    require_state_version(name_, state.version, 1);
    require(state.nominal_weight >= 0 && std::isfinite(state.nominal_weight),
            "{}: the saved nominal weight is {}; resume from an undamaged checkpoint", name_,
            state.nominal_weight);
    scaler_.restore(state.scaler);
    nominal_weight_ = state.nominal_weight;
    non_finite_in_a_row_ = state.non_finite_in_a_row;
  }

 private:
  /// No metric may have this name.
  static constexpr std::string_view loss_name{};

  struct Loss {
    std::int64_t micro_batch;
    Form form;
    Number value;
    Number weight;
  };

  static double power_of_two_in(double value) { return std::ldexp(1.0, std::ilogb(value)); }

  double nominal_weight() const {
    return nominal_weight_ > 0 ? nominal_weight_ : power_of_two_in(setting_.expected_weight);
  }

  void check_optimizers() const {
    std::unordered_set<const c10::TensorImpl*> own;
    for (const auto& parameter : parameters_) own.insert(parameter.tensor.unsafeGetTensorImpl());
    for (auto* optimizer : optimizers_) {
      require(
          dynamic_cast<torch::optim::LBFGS*>(optimizer) == nullptr,
          "{}: LBFGS needs a closure that recomputes the loss, which Run cannot give; use another optimizer",
          name_);
      for (const auto& group : optimizer->param_groups()) {
        for (const auto& parameter : group.params()) {
          if (!parameter.defined() || own.contains(parameter.unsafeGetTensorImpl())) continue;
          fail(
              "{}: the optimizer holds a parameter of shape {} that is not the model's, so it would not be "
              "reduced or saved; register it in the model",
              name_, parameter.sizes().vec());
        }
      }
    }
  }

  /// Parameters may be frozen or thawed between updates, so the reducer is checked against them each time.
  void open(std::int64_t micro_batches) {
    if (std::exchange(open_, true)) return;
    if (!reducer_fits()) {
      std::vector<at::Tensor> trainable;
      for (auto it = parameters_.rbegin(); it != parameters_.rend(); ++it) {
        if (it->tensor.requires_grad()) trainable.push_back(it->tensor);
      }
      require<UsageError>(!trainable.empty(), "{}: every parameter is frozen; thaw some before backward",
                          name_);
      reducer_.reset();
      reducer_ = std::make_unique<Reducer>(group_, std::move(trainable), setting_.reduction, setting_.exact);
    }
    micro_batches_ = micro_batches;
    reducer_->begin(micro_batches);
  }

  bool reducer_fits() const {
    if (!reducer_) return false;
    const auto& stack = reducer_->stack();
    auto index = stack.parameters().size();
    for (const auto& [name, tensor] : parameters_) {
      if (!tensor.requires_grad()) continue;
      if (index == 0) return false;
      if (!tensor.is_same(stack.parameters()[--index])) return false;
      if (tensor.dtype() != stack.sum(index).dtype() || tensor.sizes() != stack.sum(index).sizes())
        return false;
    }
    return index == 0;
  }

  void require_no_stray_gradient() const {
    for (const auto& [name, tensor] : parameters_) {
      if (!tensor.requires_grad() || !tensor.grad().defined()) continue;
      fail<UsageError>(
          "{}: {} has a gradient that would not be reduced; call step.backward_mean or "
          "step.backward_sum instead of loss.backward()",
          name_, name);
    }
  }

  void drop_gradients() const {
    for (const auto& parameter : parameters_) parameter.tensor.mutable_grad().reset();
  }

  void count_non_finite(const UpdateResult& result) {
    if (setting_.precision == Precision::fp16) return scaler_.update(!result.applied());
    non_finite_in_a_row_ = result.applied() ? 0 : non_finite_in_a_row_ + 1;
    require<NumericError>(
        non_finite_in_a_row_ <= options_.max_non_finite,
        "{}: the loss is {} and the gradient norm {}, not finite for {} updates in a row; the "
        "weights are those from before. Lower the learning rate, or raise max_non_finite",
        name_, result.loss, result.grad_norm, non_finite_in_a_row_);
  }

  Group group_;
  std::string name_;
  std::vector<NamedTensor> parameters_;
  Optimizers optimizers_;
  UpdateOptions options_;
  Setting setting_;
  bool isolated_ = false;

  LossScaler scaler_;
  double nominal_weight_ = 0;
  std::int64_t non_finite_in_a_row_ = 0;

  std::unique_ptr<Reducer> reducer_;
  bool open_ = false;
  std::int64_t micro_batches_ = 0;
  std::vector<Loss> losses_;
  double factor_ = 1;  ///< What the summed gradients still have to be multiplied by.
};

}  // namespace lockstep::detail
