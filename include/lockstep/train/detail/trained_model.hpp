#pragma once

#include <torch/nn/modules/embedding.h>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/weak_index.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/detail/gradient_scale.hpp>
#include <lockstep/train/detail/known_gradients.hpp>
#include <lockstep/train/detail/model_buffers.hpp>
#include <lockstep/train/detail/model_optimizers.hpp>
#include <lockstep/train/detail/pending_gradient.hpp>
#include <lockstep/train/detail/reducer.hpp>
#include <lockstep/train/detail/replicas.hpp>
#include <lockstep/train/detail/skip_watch.hpp>
#include <lockstep/train/detail/step_fingerprint.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/detail/update_settings.hpp>
#include <lockstep/train/scheduler.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// What is known of a model's gradients, from a step's first backward to its update.
struct StepGradients {
  std::int64_t pass = 0;
  std::vector<Term> losses{};
  std::vector<std::vector<bool>> used_sets{};  ///< This rank's `used_sets` for the control message.
  std::vector<bool> used{};                    ///< The parameters that any rank used, once that is known.
  bool backward_failed = false;
  double factor = 1;                      ///< What their sum still has to be multiplied by.
  std::optional<UpdateResult> reduced{};  ///< Set once `reduce` has shown them to the user.

  /// Notes the parameters that the latest loss used. The host does not know whether a weight on the device is
  /// 0.
  void note_used(std::vector<bool> used) {
    auto& loss = losses.back();
    if (!loss.weight.on_device().defined()) {
      for (std::size_t index = 0; index < used.size(); ++index)
        used_sets[0][index] = used_sets[0][index] || used[index];
      return;
    }
    loss.used_set = std::find(used_sets.begin() + 1, used_sets.end(), used) - used_sets.begin();
    if (loss.used_set == std::ssize(used_sets)) used_sets.push_back(std::move(used));
  }
};

inline std::vector<at::Tensor> sparse_tables_in(torch::nn::Module& model) {
  std::vector<at::Tensor> tables;
  for (const auto& [name, part] : named_parts(model)) {
    if (const auto* table = part->as<torch::nn::Embedding>(); table != nullptr && table->options.sparse())
      tables.push_back(table->weight);
    if (const auto* table = part->as<torch::nn::EmbeddingBag>(); table != nullptr && table->options.sparse())
      tables.push_back(table->weight);
  }
  return tables;
}

/// Holds one model's gradients, buffers, optimizers and schedule, and does the arithmetic of its update. The
/// Trainer makes these calls, in order.
class TrainedModel {
 public:
  /// Collective. With no `optimizers`, an applied update leaves the gradients on the parameters. Making the
  /// scheduler sets the optimizers' rates, so that comes after all checks.
  TrainedModel(Group group, std::string name, const ModelRef& model, const UpdateSettings& settings,
               const UpdateOptions& options, const Optimizers* optimizers,
               c10::function_ref<std::shared_ptr<Scheduler>()> make_scheduler)
      : group_(std::move(group)),
        name_(std::move(name)),
        parameters_(distinct(model->named_parameters())),
        settings_(settings),
        options_(options),
        scale_(name_, options, settings.loss_scaling, settings.expected_weight),
        buffers_(group_, model, settings),
        skips_(name_, settings, group_.is_main()),
        sparse_tables_(sparse_tables_in(*model)) {
    require(options.max_grad_norm.value_or(1) > 0,
            "{}: max_grad_norm is {}; give a positive number, or leave it out for no clipping", name_,
            options.max_grad_norm.value_or(1));
    require_clear_step_channel(group_);
    discard_gradients();
    if (optimizers != nullptr) {
      require_usable_optimizers(name_, parameters_, *optimizers);
      if (make_scheduler) scheduler_ = make_scheduler();
      optimizers_ = std::make_shared<ModelOptimizers>(group_, name_, parameters_, *optimizers,
                                                      settings.shard_optimizer, options.master_weights);
      for (const auto* optimizer : *optimizers) WeakIndex<ModelOptimizers>::add(optimizer, optimizers_);
    }
  }
  TrainedModel(const TrainedModel&) = delete;
  TrainedModel& operator=(const TrainedModel&) = delete;
  ~TrainedModel() { remove_pending_gradients(); }

  const std::string& name() const { return name_; }
  Scheduler& scheduler() const { return *scheduler_; }
  ModelBuffers& buffers() { return buffers_; }
  const SkipWatch& skips() const { return skips_; }
  double loss_scale() const { return scale_.loss_scale(); }
  double gradient_scale() const { return scale_.before_backward(); }
  UpdateState state() const { return scale_.state(); }
  void restore(const UpdateState& state) { scale_.restore(state); }

  /// True if the model has gradients that no update has taken.
  bool has_gradients() const { return gradients_.has_value(); }
  bool has_optimizers() const { return optimizers_ != nullptr; }
  bool has_unsaved_optimizer_state() const { return optimizers_ && optimizers_->has_unsaved_state(); }

  /// True if the latest update that had gradients was skipped, as they were not finite.
  bool is_stuck() const { return is_stuck_; }

  /// True if `reduce` has shown the gradients to the user.
  bool is_reduced() const { return gradients_ && gradients_->reduced; }

  /// True if this micro-batch's backward has begun.
  bool has_counted(std::int64_t micro_batch) const {
    return gradients_ && !gradients_->losses.empty() && gradients_->losses.back().micro_batch == micro_batch;
  }

  /// For one model among several: its backward leaves the others' gradients alone, and its buckets wait for
  /// its update, the only order that ranks with and without micro-batches are sure to share.
  void isolate(bool isolated) {
    if (std::exchange(isolated_, isolated) != isolated) reducer_.reset();
  }

  /// Makes buckets wait for the update. Call it before the model's first backward.
  void forgo_overlap() { settings_.reduction.overlap = false; }

  void begin_step() {
    if (gradients_) discard_gradients();
    last_updated_pass_ = 0;
  }

  void begin_pass() {
    note_trainable();
    if (is_sharded()) versions_at_pass_ = sum_of_versions();
  }

  /// Fixes the parameters of the next update, as a backward does, in case this rank has none.
  void note_trainable() {
    if (!gradients_) trainable_ = trainable_now();
  }

  /// After this rank's last micro-batch.
  void end_pass() const {
    if (gradients_ && !gradients_->reduced) put_pending_gradients();
  }

  /// Collective. Completes the exchange that some ranks began in a step that was then dropped.
  void finish_dropped_exchange(const StepInfo& step) {
    const bool began = reducer_ && reducer_->is_exchanging();
    const int sender = group_.all_reduce(began ? group_.rank() : -1, Reduce::max);
    if (sender < 0) return;
    // The other ranks may have left the step before they saw its size, or which parameters it trains.
    const auto micro_batches = group_.broadcast(step.micro_batches.value_or(0), sender);
    trainable_ = group_.broadcast(trainable_, sender);
    remove_pending_gradients();
    if (!began) {
      discard_gradients();
      open(0, micro_batches);
    }
    reducer_->start_exchange();
    reducer_->finish_exchange();
    discard_gradients();
  }

  /// If autograd throws, the step's update is skipped on all ranks. Any earlier error changes nothing.
  void backward(const StepInfo& step, std::int64_t pass, std::int64_t micro_batch, Aggregation aggregation,
                const at::Tensor& loss, const Number& weight) {
    Term term{micro_batch, aggregation, loss, weight};
    require_fresh_backward(step, pass, micro_batch);
    require_weight(weight.value());
    require<UsageError>(loss.requires_grad(),
                        "{}: the loss does not depend on any parameter that needs a gradient; look for "
                        "detach() or a NoGradGuard",
                        name_);
    require_no_stray_gradient();
    note_trainable();
    auto& gradients = open(pass, step.micro_batches);
    gradients.losses.push_back(std::move(term));
    if (!weight.on_device().defined() && weight.value() == 0) return;
    try {
      gradients.note_used(differentiate(micro_batch, aggregation, loss, weight));
    } catch (...) {
      gradients.backward_failed = true;
      throw;
    }
    put_pending_gradients();
  }

  /// Closes the pass's gradients, and returns what this rank has to tell the others of them.
  ControlMessage control_message(const StepInfo& step, std::int64_t pass) {
    require<UsageError>(pass > last_updated_pass_,
                        "{}: an update needs a loop over the step's micro-batches before it", name_);
    require_no_stray_gradient();
    if (optimizers_) optimizers_->require_own(parameters_);
    if (scheduler_) scheduler_->begin_update();
    auto& gradients = open(pass, step.micro_batches);
    return {.trainable = crc32c(trainable_.data(), trainable_.size() * sizeof(std::size_t)),
            .options = optimizers_ && group_.size() > 1 ? optimizers_->checksum_of_options() : 0,
            .news = {.backward_failed = gradients.backward_failed,
                     .changed_parameters = is_sharded() && sum_of_versions() != versions_at_pass_},
            .used_sets = std::move(gradients.used_sets),
            .losses = std::move(gradients.losses)};
  }

  /// Collective. Sends the buckets that backward has not sent.
  void start_exchange() { reducer_->start_exchange(); }

  /// Collective. Completes the sums, and returns their squared norm, on the device.
  at::Tensor finish_exchange() { return reducer_->finish_exchange(); }

  /// Collective. Owners are about to overwrite the replicas, after which a difference would never show.
  void check_sharded_replicas(const StepInfo& step, const ControlTotals& totals) {
    const auto period = settings_.check_replicas_every;
    if (!is_sharded() || period == 0) return;
    if (is_replica_check_due(period, step.number, ++sharded_updates_) || totals.news.changed_parameters)
      require_equal_replicas(group_, parameters_);
  }

  /// Takes back the gradients that the user may have changed since `reduce`. Returns their squared norm.
  at::Tensor reread_gradients() { return reducer_->reread_gradients(gradients_->used); }

  /// Decides the update from the totals of all ranks. `origin` names a loss that is not finite. The sums are
  /// not yet scaled.
  UpdateResult judge(const StepInfo& step, const ControlTotals& totals, std::string origin) {
    gradients_->used = totals.used_parameters;
    non_finite_origin_ = std::move(origin);
    was_asked_to_skip_ = totals.requests.skip;
    UpdateResult result{.lr = scheduler_ ? scheduler_->lr() : 0, .metrics = metrics_of(totals.metrics)};
    if (totals.loss.weight == 0) {
      result.skip = Skip::no_weight;
      return result;
    }
    result.loss = totals.loss.value();
    result.weight = totals.loss.weight;
    gradients_->factor = scale_.after_reduction(result.weight);
    scale_.observe_weight(result.weight / static_cast<double>(step.micro_batches.value_or(group_.size())));
    decide(result, totals);
    return result;
  }

  /// Decides again after `reduce`, since the user may have changed the gradients or asked to skip.
  UpdateResult judge_again(const ControlTotals& totals) const {
    auto result = reduced_result();
    decide(result, totals);
    return result;
  }

  /// The sums after `judge`, for a fingerprint.
  UpdateSums describe_sums(const ControlTotals& totals) const {
    UpdateSums sums{name_, totals.losses, {}, scheduler_->lr()};
    for (std::size_t index = 0; index < trainable_.size(); ++index) {
      if (!gradients_->used[index]) continue;
      const auto& [name, parameter] = parameters_[trainable_[index]];
      const bool is_own = optimizers_->is_sharded() ? optimizers_->keeps_state_of(parameter)
                                                    : std::cmp_equal(index % group_.size(), group_.rank());
      sums.gradients.push_back({name, is_own ? reducer_->sum(index).to_dense() : at::Tensor()});
    }
    return sums;
  }

  /// Collective. Puts the gradients of the mean loss on the parameters, unclipped.
  void show_gradients(const UpdateResult& result) {
    reducer_->share_sums();
    reducer_->scale(std::exchange(gradients_->factor, 1.0));
    reducer_->give_gradients(gradients_->used);
    gradients_->reduced = result;
  }

  const UpdateResult& reduced_result() const { return *gradients_->reduced; }

  /// Before the optimizers step on gradients that `reduce` has shown.
  void require_same_optimizers() {
    if (optimizers_) optimizers_->require_own(parameters_);
    if (scheduler_) scheduler_->require_own_rates();
  }

  /// Collective. Unless the update is skipped: clips, steps the optimizers and the schedule, and keeps the
  /// pass's buffers.
  void apply(const StepInfo& step, std::int64_t pass, const UpdateResult& result) {
    const auto gradients = *std::exchange(gradients_, std::nullopt);
    last_updated_pass_ = pass;
    if (result.applied()) step_optimizers(result, gradients);
    if (scheduler_)
      scheduler_->step({1, step.samples, tokens_of(step, result)},
                       result.applied() ? WorkOutcome::applied : WorkOutcome::skipped);
    if (!result.applied() || optimizers_) discard_gradients();
    buffers_.commit(result.applied());
  }

  /// Moves the loss scale, and warns of a skip. Throws NumericError after too many that were not finite.
  void count(const StepInfo& step, const UpdateResult& result) {
    if (result.applied() || result.skip == Skip::non_finite) is_stuck_ = !result.applied();
    scale_.count(result, non_finite_origin_);
    if (result.skip != Skip::no_weight || !was_asked_to_skip_)
      skips_.count(step.number, result, non_finite_origin_);
  }

  /// The tokens that an update counts.
  static std::int64_t tokens_of(const StepInfo& step, const UpdateResult& result) {
    return step.tokens.value_or(std::llround(result.weight));
  }

  void discard_gradients() {
    for (const auto& parameter : parameters_) parameter.tensor.mutable_grad().reset();
    gradients_.reset();
  }

  /// Discards only the gradients that an update left on the parameters, so that a stray one is still noticed.
  void discard_reduced_gradients() {
    if (reducer_) reducer_->take_back_gradients();
  }

  void remove_pending_gradients() const noexcept {
    for (const auto& [name, tensor] : parameters_) {
      if (PendingGradient::is(tensor.grad())) tensor.mutable_grad().reset();
    }
  }

  void require_no_stray_gradient() const {
    remove_pending_gradients();
    for (const auto& [name, tensor] : parameters_) {
      if (!tensor.requires_grad() || !tensor.grad().defined()) continue;
      fail<UsageError>(
          "{}: {} has a gradient that would not be reduced; call backward_mean or backward_sum instead of "
          "loss.backward(){}",
          name_, name, optimizers_ ? "" : ", and zero_grad() after replacing a gradient");
    }
  }

 private:
  bool is_sharded() const { return optimizers_ && optimizers_->is_sharded(); }

  std::int64_t sum_of_versions() const {
    std::int64_t sum = 0;
    for (const auto& parameter : parameters_) sum += version_of(parameter.tensor);
    return sum;
  }

  void put_pending_gradients() const {
    for (const auto& parameter : reducer_->parameters()) {
      if (!parameter.grad().defined()) parameter.mutable_grad() = PendingGradient::tensor();
    }
  }

  /// A parameter may go unused in some steps, but not in the first, nor can all be frozen.
  void require_something_to_step(const std::vector<bool>& used) const {
    const bool is_first = scheduler_ && scheduler_->applied().updates == 0;
    const auto& trainable = reducer_->parameters();
    for (std::size_t index = 0; index < trainable.size(); ++index) {
      if ((used[index] || !is_first) && optimizers_->holder_of(trainable[index]) != nullptr) return;
    }
    fail<UsageError>(
        "{}: no parameter of its optimizers has a gradient, so nothing would be learned; give them the "
        "parameters that the loss depends on, and thaw those",
        name_);
  }

  void require_fresh_backward(const StepInfo& step, std::int64_t pass, std::int64_t micro_batch) const {
    if (!gradients_) return;
    require<UsageError>(gradients_->pass == pass && !gradients_->reduced,
                        "{}: it has gradients from an earlier pass over step {}; update it first", name_,
                        step.number);
    require<UsageError>(!has_counted(micro_batch),
                        "{}: backward was called twice for one micro-batch; add the losses and call it once",
                        name_);
  }

  /// Indices into `parameters_`, last first, as backward should reach them.
  std::vector<std::size_t> trainable_now() const {
    std::vector<std::size_t> indices;
    for (auto index = parameters_.size(); index-- > 0;) {
      if (parameters_[index].tensor.requires_grad()) indices.push_back(index);
    }
    return indices;
  }

  /// Parameters may be frozen or thawed between updates, so the reducer is checked against them each time.
  StepGradients& open(std::int64_t pass, std::optional<std::int64_t> micro_batches) {
    if (gradients_) return *gradients_;
    require<UsageError>(!trainable_.empty(), "{}: every parameter is frozen; thaw some before backward",
                        name_);
    std::vector<at::Tensor> tensors;
    tensors.reserve(trainable_.size());
    for (const auto index : trainable_) tensors.push_back(parameters_[index].tensor);
    std::vector<std::size_t> sparse;
    for (std::size_t index = 0; optimizers_ && !sparse_tables_.empty() && index < tensors.size(); ++index) {
      const auto is_this = [&](const at::Tensor& table) { return table.is_same(tensors[index]); };
      if (std::ranges::any_of(sparse_tables_, is_this) && optimizers_->takes_sparse_gradient(tensors[index]))
        sparse.push_back(index);
    }
    if (!reducer_ || !reducer_->fits(tensors, sparse)) {
      auto settings = settings_;
      settings.reduction.overlap &= !isolated_;
      auto owners = optimizers_ ? optimizers_->owners_of(tensors) : std::vector<int>();
      reducer_.reset();
      reducer_ = std::make_unique<Reducer>(group_, std::move(tensors), settings, std::move(owners), sparse);
    }
    reducer_->begin(micro_batches);
    return gradients_.emplace(
        StepGradients{.pass = pass, .used_sets = {std::vector<bool>(trainable_.size())}});
  }

  /// Returns which parameters had a gradient.
  std::vector<bool> differentiate(std::int64_t micro_batch, Aggregation aggregation, const at::Tensor& loss,
                                  const Number& weight) {
    const auto& device_weight = weight.on_device();
    const auto wide_loss = loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat));
    const double scale = scale_.before_backward();
    const auto seed = aggregation == Aggregation::weighted_sum ? at::scalar_tensor(scale, wide_loss.options())
                      : device_weight.defined()
                          ? (device_weight * scale).to(wide_loss.options())
                          : at::scalar_tensor(scale * weight.value(), wide_loss.options());
    const auto inputs = isolated_ ? std::optional<at::TensorList>(reducer_->parameters()) : std::nullopt;
    return reducer_->add(
        micro_batch,
        [&] {
          if (!isolated_ && KnownGradients::try_backward(wide_loss, seed, *reducer_)) return;
          wide_loss.backward(loss.dim() == 0 ? seed : seed.view(loss.sizes()), {}, false, inputs);
        },
        device_weight.defined() ? device_weight == 0 : at::Tensor());
  }

  void decide(UpdateResult& result, const ControlTotals& totals) const {
    result.grad_norm = std::sqrt(totals.squared_grad_norm) * gradients_->factor;
    if (!std::isfinite(result.loss) || !std::isfinite(result.grad_norm)) result.skip = Skip::non_finite;
    if (result.applied() && totals.requests.skip) result.skip = Skip::requested;
    if (result.applied() && totals.news.backward_failed) result.skip = Skip::backward_failed;
  }

  void step_optimizers(const UpdateResult& result, const StepGradients& gradients) {
    // The small term is that of LibTorch's clip_grad_norm_.
    const double clip = std::min(1.0, options_.max_grad_norm.value_or(INFINITY) / (result.grad_norm + 1e-6));
    reducer_->scale(gradients.factor * clip);
    if (!optimizers_) return reducer_->give_gradients(gradients.used);
    require_something_to_step(gradients.used);
    optimizers_->step(*reducer_, gradients.used, settings_.reduction.bucket_bytes);
  }

  Group group_;
  std::string name_;
  std::vector<NamedTensor> parameters_;
  UpdateSettings settings_;
  UpdateOptions options_;
  GradientScale scale_;
  ModelBuffers buffers_;
  SkipWatch skips_;
  std::vector<at::Tensor> sparse_tables_;
  std::shared_ptr<ModelOptimizers> optimizers_;  ///< Null if the program steps its own.
  std::shared_ptr<Scheduler> scheduler_;
  bool isolated_ = false;
  bool is_stuck_ = false;
  bool was_asked_to_skip_ = false;  ///< True if a rank asked to skip in the latest reduction.
  std::string non_finite_origin_;   ///< Where that reduction's loss was not finite, for messages.
  std::int64_t versions_at_pass_ = 0;
  std::int64_t sharded_updates_ = 0;
  std::vector<std::size_t> trainable_;  ///< The parameters of the update under way.

  std::unique_ptr<Reducer> reducer_;
  std::optional<StepGradients> gradients_;
  std::int64_t last_updated_pass_ = 0;
};

}  // namespace lockstep::detail
