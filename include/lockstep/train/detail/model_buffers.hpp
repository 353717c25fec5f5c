#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/train/detail/buffer_mean.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/detail/starting_buffers.hpp>
#include <lockstep/train/detail/update_settings.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Makes buffers that change in forward (BatchNorm, spectral norm, fake quantisation) independent of the
/// layout: every micro-batch starts from the step's buffers, and an update keeps the mean of their changes.
/// Buffers that never change cost no collective.
///
/// A step that was not announced is noticed only after its first forward. All of a rank's micro-batches then
/// count as one, which starts from the latest update.
class ModelBuffers {
 public:
  ModelBuffers(Group group, const ModelRef& model, const UpdateSettings& settings)
      : group_(std::move(group)),
        settings_(settings),
        start_(model, group_.device(), /*check_values=*/true),
        is_moving_(start_.live().size()),
        kept_(start_.live().size()) {
    start_.note();
  }

  bool has_sums() const { return !start_.kinds().summed.empty(); }

  /// After the program has loaded the model.
  void note_start() { start_.note(); }

  void begin_pass(std::optional<std::int64_t> micro_batches) {
    micro_batches_ = micro_batches;
    if (micro_batches) start_.note();
    outcome_count_ = 0;
    weights_.clear();
    kept_state_ = start_.live().empty() ? Kept::none : Kept::on_each_rank;
  }

  /// A micro-batch weighs as this model's loss does, or else as the first of another's.
  void note_weight(const Number& weight, bool is_own) {
    if (micro_batches_ && is_own) weights_.clear();
    if (is_own || weights_.empty()) weights_.push_back(weight);
  }

  void end_micro_batch(std::int64_t micro_batch) {
    if (!micro_batches_ && !start_.fits()) start_.refit();
    if (micro_batches_) start_.require_sound_forward();
    if (start_.live().empty()) return weights_.clear();
    if (outcome_count_ == outcomes_.size()) outcomes_.emplace_back();
    auto& outcome = outcomes_[outcome_count_++];
    outcome.micro_batch = micro_batch;
    outcome.weights = std::exchange(weights_, {});
    auto changed = start_.changed();
    std::vector<at::Tensor> values(changed.size());
    std::ranges::transform(changed, values.begin(), [&](std::size_t index) { return start_.live()[index]; });
    if (changed != outcome.changed || outcome.values.first_misfit(values) < values.size())
      outcome.values = BufferCopy(values, group_.device());
    copy_all(outcome.values.views, values);
    start_.write(changed, start_.values());
    outcome.changed = std::move(changed);
  }

  void put_back() {
    if (micro_batches_) start_.put_back();
  }

  bool has_changed_new() const {
    for (std::size_t k = 0; kept_state_ == Kept::on_each_rank && k < outcome_count_; ++k) {
      if (std::ranges::any_of(outcomes_[k].changed,
                              [&](std::size_t index) { return is_moving_[index] == 0; }))
        return true;
    }
    return false;
  }

  /// Collective, in the first reduction after a pass. Micro-batches count alike unless `by_weight`.
  void combine(bool any_changed_new, bool by_weight) {
    if (kept_state_ != Kept::on_each_rank) return;
    const at::NoGradGuard no_grad;
    kept_state_ = Kept::on_all_ranks;
    if (any_changed_new) agree_on_moving();
    if (moving_.empty()) return;
    const auto& start = start_.values();
    if (!mean_ || !start[0].is_same(mean_is_for_)) mean_.emplace(group_, settings_, start_.kinds(), moving_);
    mean_is_for_ = start[0];
    mean_->begin(start, micro_batches_);
    for (std::size_t k = 0; k < outcome_count_; ++k) {
      const auto& [micro_batch, weights, changed, copy] = outcomes_[k];
      auto values = start;
      for (std::size_t i = 0; i < changed.size(); ++i) values[changed[i]] = copy.views[i];
      mean_->add(micro_batch, values, sum_of(by_weight ? weights : std::vector<Number>{1}));
    }
    mean_->finish(start, kept_);
  }

  /// For the model's own update, which has the last word on the pass.
  void commit(bool applied) {
    const auto state = std::exchange(kept_state_, Kept::none);
    if (!micro_batches_ && state != Kept::none) {
      // The changes may be the program's own, so a skip undoes only those that are not finite.
      for (const auto index : applied ? std::vector<std::size_t>() : moving_)
        kept_[index] = at::where(kept_[index].isfinite(), kept_[index], start_.values()[index]);
      start_.write(moving_, kept_);
      start_.note();
    } else if (applied && (state == Kept::on_all_ranks || state == Kept::rejected)) {
      replace(start_.values(), kept_);
    } else if (!applied && state == Kept::accepted) {
      replace(kept_, start_.values());
    }
  }

  /// For another model's update: the first after a pass decides, until this model has its own.
  void follow(bool applied) {
    if (kept_state_ != Kept::on_all_ranks) return;
    if (applied) replace(start_.values(), kept_);
    kept_state_ = applied ? Kept::accepted : Kept::rejected;
  }

 private:
  enum class Kept { none, on_each_rank, on_all_ranks, accepted, rejected };

  /// What one of this rank's micro-batches made of the buffers.
  struct Outcome {
    std::int64_t micro_batch = 0;
    std::vector<Number> weights;
    std::vector<std::size_t> changed;
    BufferCopy values;
  };

  at::Tensor sum_of(const std::vector<Number>& weights) const {
    double on_host = 0;
    for (const auto& weight : weights) on_host += weight.value();
    auto sum = at::scalar_tensor(on_host, at::TensorOptions(group_.device()).dtype(at::kDouble));
    for (const auto& weight : weights) {
      if (weight.on_device().defined()) sum += weight.on_device();
    }
    return sum;
  }

  /// Collective.
  void agree_on_moving() {
    for (std::size_t k = 0; k < outcome_count_; ++k) {
      for (const auto index : outcomes_[k].changed) is_moving_[index] = 1;
    }
    const auto by_rank = group_.all_gather(is_moving_);
    moving_.clear();
    for (std::size_t index = 0; index < is_moving_.size(); ++index) {
      is_moving_[index] = std::ranges::any_of(by_rank, [&](const auto& flags) { return flags[index] != 0; });
      if (is_moving_[index] != 0) moving_.push_back(index);
    }
    mean_.reset();
  }

  /// Takes the buffers from `from` to `to`, and keeps what the program has done to them since the pass.
  void replace(const std::vector<at::Tensor>& from, const std::vector<at::Tensor>& to) {
    const at::NoGradGuard no_grad;
    start_.require_same_form("the program");
    for (const auto index : moving_) {
      if (!start_.differs(index, from[index])) continue;
      const auto& [name, live] = start_.kinds().changing[index];
      if (have_same_bits(to[index], from[index])) {
        to[index].copy_(live);
      } else {
        require<UsageError>(std::ranges::count(start_.kinds().summed, index) > 0,
                            "lockstep: forward changes the buffer {}, and so did the program before the "
                            "update; change it after the update, or declare it summed",
                            name);
        to[index].add_(live - from[index]);
      }
      from[index].copy_(live);
    }
    start_.write(moving_, to);
  }

  Group group_;
  UpdateSettings settings_;
  StartingBuffers start_;
  std::optional<std::int64_t> micro_batches_;
  std::vector<Number> weights_;    ///< Of the micro-batch under way.
  std::vector<Outcome> outcomes_;  ///< Their memory is kept from pass to pass.
  std::size_t outcome_count_ = 0;
  /// The buffers that any rank has seen change, as flags and as indices.
  std::vector<std::uint8_t> is_moving_;
  std::vector<std::size_t> moving_;
  std::optional<BufferMean> mean_;
  at::Tensor mean_is_for_;        ///< Tells when the buffers have got other forms.
  std::vector<at::Tensor> kept_;  ///< The moving buffers as an update will leave them.
  Kept kept_state_ = Kept::none;
};

}  // namespace lockstep::detail
