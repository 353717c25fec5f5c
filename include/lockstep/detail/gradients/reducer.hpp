#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/gradients/gradient_exchange.hpp>
#include <lockstep/detail/gradients/gradient_hook.hpp>
#include <lockstep/detail/gradients/gradient_stack.hpp>
#include <lockstep/detail/gradients/sum_tree.hpp>
#include <lockstep/train/reduction_options.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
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
  /// Which parameters this rank has had a gradient for since `begin`.
  const std::vector<bool>& used() const { return used_; }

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
    used_.assign(size(), false);
    exchange_.begin(micro_batches.value_or(group_.size()));
  }

  /// Adds the gradients that `backward` leaves on the parameters, also if it throws. Micro-batches come in
  /// rising order, and those left out count as having none. So does this one if `zero_weight`, a boolean on
  /// the device, holds.
  void add(std::int64_t micro_batch, c10::function_ref<void()> backward, const at::Tensor& zero_weight = {}) {
    skip_to(micro_batch);
    open_leaf(zero_weight);
    try {
      backward();
    } catch (...) {
      close_leaf();
      throw;
    }
    close_leaf();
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
      stack_.push(index, gradient, 0, 0);
      if (gradient.defined()) gradient = gradients_[index];
    }
    return stack_.squared_norm();
  }

  /// A 16-bit gradient is rounded only here, after the scaling.
  void scale(double factor) {
    stack_.scale(factor);
    for (std::size_t index = 0; index < size(); ++index) {
      if (!gradients_[index].is_same(stack_.sum(index))) gradients_[index].copy_(stack_.sum(index));
    }
  }

  /// Whether it has sent buckets that the other ranks have yet to answer.
  bool is_exchanging() const { return exchange_.is_under_way(); }

 private:
  /// The micro-batch being added.
  struct Leaf {
    int merges = 0;
    at::Tensor zero_weight{};
    std::vector<bool> taken{};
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
    leaf_ = Leaf{.merges = merges, .zero_weight = zero_weight, .taken = std::vector<bool>(size())};
  }

  void close_leaf() {
    for (std::size_t index = 0; index < size(); ++index) {
      if (!leaf_->taken[index]) take(index);
    }
    depth_ += 1 - leaf_->merges;
    ++next_;
    leaf_.reset();
  }

  void take(std::size_t index) {
    auto gradient = std::exchange(parameter(index).mutable_grad(), at::Tensor());
    if (gradient.defined()) {
      used_[index] = true;
      if (leaf_->zero_weight.defined()) gradient = gradient.to_dense().masked_fill(leaf_->zero_weight, -0.0);
    }
    stack_.push(index, gradient, depth_, leaf_->merges);
    leaf_->taken[index] = true;
  }

  void on_gradient(std::size_t index) {
    if (!leaf_) return;
    require<UsageError>(!leaf_->taken[index],
                        "backward: one parameter got two gradients, as happens when a backward starts "
                        "another; set reduction.overlap to false");
    take(index);
    if (next_ + 1 < share_.end) return;
    auto& ready = leaf_->taken_in_order;
    while (ready < size() && leaf_->taken[ready]) ++ready;
    exchange_.start_ready_buckets(ready);
  }

  Group group_;
  bool full_determinism_;
  GradientStack stack_;
  GradientExchange exchange_;
  std::vector<at::Tensor> gradients_;  ///< The sums, in their parameters' types.
  std::deque<GradientHook> hooks_;

  std::optional<SumTree> tree_;  ///< None: this rank adds in sequence.
  Range share_;
  std::int64_t next_ = 0;  ///< The micro-batch to add next.
  int depth_ = 0;          ///< Levels of the stack that are in use.
  std::vector<bool> used_;
  std::optional<Leaf> leaf_;
};

}  // namespace lockstep::detail
