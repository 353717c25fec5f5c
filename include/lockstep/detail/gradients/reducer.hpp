#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/device/streams.hpp>
#include <lockstep/detail/gradients/gradient_batch.hpp>
#include <lockstep/detail/gradients/gradient_exchange.hpp>
#include <lockstep/detail/gradients/gradient_hook.hpp>
#include <lockstep/detail/gradients/gradient_stack.hpp>
#include <lockstep/detail/gradients/sum_tree.hpp>
#include <lockstep/detail/step/buffer_copy.hpp>
#include <lockstep/train/reduction_options.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Sums the gradients of a step's micro-batches, first on this rank and then across ranks.
class Reducer {
 public:
  /// `parameters` are distinct, need gradients, and come in the order in which backward should reach them.
  Reducer(const Group& group, std::vector<at::Tensor> parameters, const ReductionOptions& options,
          bool full_determinism)
      : group_(group),
        full_determinism_(full_determinism),
        overlap_(options.overlap),
        batch_bytes_(options.bucket_bytes),
        stack_(std::move(parameters), group.size()),
        exchange_(group, stack_, options.bucket_bytes, full_determinism) {
    for (std::size_t index = 0; index < size(); ++index) {
      const auto& sum = stack_.sum(index);
      const auto type = parameter(index).scalar_type();
      gradients_.push_back(type == sum.scalar_type() ? sum : at::empty_like(sum, type));
      // Each gradient is taken as soon as it is complete, while it is still in the cache.
      if (options.overlap) hooks_.emplace_back(parameter(index), [this, index] { on_gradient(index); });
    }
  }
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  const std::vector<at::Tensor>& parameters() const { return stack_.parameters(); }

  /// Whether it was made for these parameters, with their present types and shapes.
  bool fits(const std::vector<at::Tensor>& tensors) const {
    if (tensors.size() != size()) return false;
    for (std::size_t index = 0; index < size(); ++index) {
      const auto& tensor = tensors[index];
      const auto& gradient = gradients_[index];
      if (!tensor.is_same(parameter(index)) || tensor.dtype() != gradient.dtype() ||
          tensor.sizes() != gradient.sizes())
        return false;
    }
    return true;
  }

  /// `micro_batches` are those of all ranks. With none, this rank adds any number in sequence, from 0, and
  /// that sum is its one leaf of the tree. No bucket can then start early, since no backward is known to be
  /// the last.
  void begin(std::optional<std::int64_t> micro_batches) {
    tree_.reset();
    if (micro_batches && full_determinism_) tree_.emplace(*micro_batches);
    share_ = micro_batches ? share_of(*micro_batches, group_.rank(), group_.size()) : Range{0, max_count};
    next_ = share_.begin;
    depth_ = 0;

    exchange_.begin(micro_batches.value_or(group_.size()));
  }

  /// Adds the gradients that `backward` leaves on the parameters, also if it throws. Micro-batches come in
  /// rising order, and those left out count as having none. So does this one if `zero_weight`, a boolean on
  /// the device, holds. Returns which parameters had a gradient.
  std::vector<bool> add(std::int64_t micro_batch, c10::function_ref<void()> backward,
                        const at::Tensor& zero_weight = {}) {
    skip_to(micro_batch);
    open_leaf(zero_weight);
    try {
      backward();
    } catch (...) {
      close_leaf();
      throw;
    }
    auto used = close_leaf();
    if (next_ == share_.end) end_pass();
    return used;
  }

  /// After this rank's last micro-batch. On NCCL, all ranks that had a backward have then launched the same
  /// collectives, so that none is left waiting on the device.
  void end_pass() {
    if (!overlap_ || !exchange_.is_nccl() || share_.end == max_count) return;
    skip_to(share_.end);
    exchange_.start_ready_buckets(size());
  }

  /// Collective. Starts whatever has not been sent yet.
  void start_exchange() {
    if (share_.end != max_count) skip_to(share_.end);
    if (depth_ == 0) {
      for (const auto& arena : stack_.arenas()) arena.fill_(-0.0);
    }
    exchange_.start_all_buckets();
  }

  /// Collective. Completes the step's sum, and returns its squared norm, on the device.
  at::Tensor finish_exchange() {
    exchange_.finish();
    return stack_.squared_norm();
  }

  /// Gives each parameter that is `used` a gradient, which holds the sum once `scale` is called. It stays in
  /// this object's memory.
  void give_gradients(const std::vector<bool>& used) const {
    for (std::size_t index = 0; index < size(); ++index) {
      if (used[index]) parameter(index).mutable_grad() = gradients_[index];
    }
  }

  void take_back_gradients() const {
    for (std::size_t index = 0; index < size(); ++index) {
      auto& gradient = parameter(index).mutable_grad();
      // `zero_grad(false)` keeps the memory, in another tensor.
      if (gradient.defined() && gradient.is_alias_of(gradients_[index])) gradient.reset();
    }
  }

  /// Takes in gradients that the user has changed, replaced or removed, and returns the new squared norm.
  at::Tensor reread_gradients() {
    const at::NoGradGuard no_grad;
    for (std::size_t index = 0; index < size(); ++index) {
      auto& gradient = parameter(index).mutable_grad();
      if (gradient.is_same(stack_.sum(index))) continue;
      put(index, gradient, 0, 0);
      if (gradient.defined()) gradient = gradients_[index];
    }
    batch_.push(stack_, 0, 0, {});
    return stack_.squared_norm();
  }

  /// A 16-bit gradient is rounded only here, after the scaling.
  void scale(double factor) {
    stack_.scale(factor);
    std::vector<at::Tensor> rounded, sums;
    for (std::size_t index = 0; index < size(); ++index) {
      if (gradients_[index].is_same(stack_.sum(index))) continue;
      rounded.push_back(gradients_[index]);
      sums.push_back(stack_.sum(index));
    }
    copy_all(rounded, sums);
  }

  /// Whether it has sent buckets that the other ranks have yet to answer.
  bool is_exchanging() const { return exchange_.is_under_way(); }

 private:
  /// The micro-batch being added.
  struct Leaf {
    int merges = 0;
    at::Tensor zero_weight{};
    std::optional<c10::Stream> stream{};  ///< On a GPU, the one that backward was called on.
    std::vector<bool> taken{};
    std::vector<bool> used{};
    std::size_t taken_in_order = 0;  ///< How many of the first parameters are all taken.
  };

  std::size_t size() const { return stack_.parameters().size(); }
  const at::Tensor& parameter(std::size_t index) const { return stack_.parameters()[index]; }

  void skip_to(std::int64_t micro_batch) {
    while (next_ < micro_batch) {
      open_leaf({});
      close_leaf();
    }
  }

  void open_leaf(const at::Tensor& zero_weight) {
    const int merges = tree_ ? tree_->merges_after({next_, next_ + 1}, share_.begin) : depth_;
    if (merges == 0) stack_.reserve(depth_ + 1);
    leaf_ = Leaf{.merges = merges,
                 .zero_weight = zero_weight,
                 .taken = std::vector<bool>(size()),
                 .used = std::vector<bool>(size())};
    if (!group_.device().is_cpu()) leaf_->stream = current_stream(group_.device());
  }

  std::vector<bool> close_leaf() {
    for (std::size_t index = 0; index < size(); ++index) {
      if (!leaf_->taken[index]) take(index);
    }
    push_batch();
    depth_ += 1 - leaf_->merges;
    ++next_;
    return std::exchange(leaf_, std::nullopt)->used;
  }

  void take(std::size_t index) {
    const auto gradient = std::exchange(parameter(index).mutable_grad(), at::Tensor());
    leaf_->used[index] = gradient.defined();
    put(index, gradient, depth_, leaf_->merges);
    leaf_->taken[index] = true;
    if (batch_.bytes() >= batch_bytes_) push_batch();
  }

  /// On a GPU, it waits in the batch.
  void put(std::size_t index, const at::Tensor& gradient, int depth, int merges) {
    if (group_.device().is_cpu()) return stack_.push(index, gradient, depth, merges);
    const auto dense =
        gradient.defined() && gradient.layout() != at::kStrided ? gradient.to_dense() : gradient;
    // A hook runs on the stream on which forward used its parameter.
    if (leaf_ && dense.defined() && current_stream(group_.device()) != leaf_->stream) {
      order_streams(current_stream(group_.device()), *leaf_->stream);
      dense.record_stream(*leaf_->stream);
    }
    batch_.add(index, dense);
  }

  void push_batch() {
    const c10::OptionalStreamGuard on_stream(leaf_->stream);
    batch_.push(stack_, depth_, leaf_->merges, leaf_->zero_weight);
  }

  void on_gradient(std::size_t index) {
    if (!leaf_) return;
    require<UsageError>(!leaf_->taken[index],
                        "backward: one parameter got two gradients, as happens when a backward starts "
                        "another; set reduction.overlap to false");
    take(index);
    if (next_ + 1 < share_.end || !batch_.empty()) return;
    auto& ready = leaf_->taken_in_order;
    while (ready < size() && leaf_->taken[ready]) ++ready;
    const c10::OptionalStreamGuard on_stream(leaf_->stream);
    exchange_.start_ready_buckets(ready);
  }

  Group group_;
  bool full_determinism_;
  bool overlap_;
  std::int64_t batch_bytes_;
  GradientStack stack_;
  GradientExchange exchange_;
  std::vector<at::Tensor> gradients_;  ///< The sums, in their parameters' types.
  std::deque<GradientHook> hooks_;

  std::optional<SumTree> tree_;  ///< None: this rank adds in sequence.
  Range share_;
  std::int64_t next_ = 0;  ///< The micro-batch to add next.
  int depth_ = 0;          ///< Levels of the stack that are in use.
  GradientBatch batch_;
  std::optional<Leaf> leaf_;
};

}  // namespace lockstep::detail
