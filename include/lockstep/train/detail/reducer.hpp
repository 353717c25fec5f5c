#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/train/detail/gradient_batch.hpp>
#include <lockstep/train/detail/gradient_exchange.hpp>
#include <lockstep/train/detail/gradient_hook.hpp>
#include <lockstep/train/detail/gradient_stack.hpp>
#include <lockstep/train/detail/sharding.hpp>
#include <lockstep/train/detail/sparse_sum.hpp>
#include <lockstep/train/detail/update_settings.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <ranges>
#include <unordered_map>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Sums the gradients of a step's micro-batches, first on this rank and then across ranks.
class Reducer {
 public:
  /// `parameters` are distinct, need gradients, and come in the order in which backward should reach them.
  /// `owners` gives for each the one rank that needs its sum, or is empty if all ranks do. The sums of those
  /// at the indices `sparse` are sparse.
  Reducer(const Group& group, std::vector<at::Tensor> parameters, const UpdateSettings& settings,
          std::vector<int> owners, const std::vector<std::size_t>& sparse = {})
      : group_(group),
        settings_(settings),
        owners_(std::move(owners)),
        parameters_(std::move(parameters)),
        stack_(with_stand_ins(parameters_, sparse), group.size()),
        exchange_(group, stack_, settings.reduction.bucket_bytes, settings.full_determinism, owners_),
        gradients_(size()) {
    for (const auto index : sparse) sparse_.emplace(index, parameter(index).detach());
    for (std::size_t index = 0; index < size(); ++index) {
      indices_.emplace(parameter(index).unsafeGetTensorImpl(), index);
      types_.push_back(parameter(index).scalar_type());
      if (types_.back() == sum(index).scalar_type()) gradients_[index] = sum(index);
      // Each gradient is taken as soon as it is complete, while it is still in the cache.
      if (settings.reduction.overlap)
        hooks_.emplace_back(parameter(index), [this, index] { on_gradient(index); });
    }
  }
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  const std::vector<at::Tensor>& parameters() const { return parameters_; }

  /// A parameter's summed gradient, in fp32 if the parameter has 16 bits.
  const at::Tensor& sum(std::size_t index) const {
    const auto sparse = sparse_.find(index);
    return sparse == sparse_.end() ? stack_.sum(index) : sparse->second.sum();
  }

  /// True if the reducer was made for these parameters, with their present types and shapes.
  bool fits(const std::vector<at::Tensor>& tensors, const std::vector<std::size_t>& sparse) const {
    if (tensors.size() != size() || !std::ranges::equal(sparse, std::views::keys(sparse_))) return false;
    for (std::size_t index = 0; index < size(); ++index) {
      const auto& tensor = tensors[index];
      if (!tensor.is_same(parameter(index)) || tensor.scalar_type() != types_[index] ||
          tensor.sizes() != sum(index).sizes())
        return false;
    }
    return true;
  }

  /// `micro_batches` are those of all ranks. With none, this rank adds any number in sequence, from 0, and
  /// that sum is its one leaf of the tree. No bucket can then start early, since no backward is known to be
  /// the last.
  void begin(std::optional<std::int64_t> micro_batches) {
    const StepChains chains(micro_batches.value_or(group_.size()),
                            micro_batches ? settings_.max_ranks : std::nullopt);
    chains_ = micro_batches && settings_.full_determinism ? std::optional(chains) : std::nullopt;
    share_ = micro_batches ? chains.share(group_.rank(), group_.size()) : Range{0, max_count};
    next_ = share_.begin;
    depth_ = 0;
    for (auto& [index, table] : sparse_) table.clear();
    exchange_.begin(chains.count());
  }

  /// Adds the gradients that `backward` leaves on the parameters, also if it throws. Micro-batches come in
  /// rising order, and those left out count as having none. So does this one if `zero_weight`, a boolean on
  /// the device, holds. Returns which parameters had a gradient.
  std::vector<bool> add(std::int64_t micro_batch, c10::function_ref<void()> backward,
                        const at::Tensor& zero_weight = {}) {
    skip_to(micro_batch);
    open_leaf(zero_weight);
    const bool overlaps = settings_.reduction.overlap && next_ + 1 == share_.end;
    const auto close = [&] {
      auto used = close_leaf();
      if (overlaps) exchange_.start_ready_buckets(size());
      return used;
    };
    try {
      if (overlaps) exchange_.begin_last_backward();
      backward();
    } catch (...) {
      close();
      throw;
    }
    return close();
  }

  /// Within the `backward` of `add`: takes `gradient * factor` for a parameter, and never forms that product
  /// whole. False, with nothing done, if that would gain nothing or pass over a hook of the user's.
  bool try_take_scaled(const at::Tensor& parameter, const at::Tensor& gradient, const at::Tensor& factor) {
    const auto found = indices_.find(parameter.unsafeGetTensorImpl());
    if (found == indices_.end()) return false;
    const auto index = found->second;
    if (!stack_.can_push_scaled(index, gradient, factor) || GradientHook::has_other(parameter)) return false;
    stack_.push_scaled(index, gradient, factor, depth_, leaf_->merges);
    leaf_->used[index] = leaf_->taken[index] = true;
    if (settings_.reduction.overlap) send_ready_buckets();
    return true;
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
    auto dense = exchange_.finish();
    for (auto& [index, table] : sparse_) table.exchange(group_);
    return with_sparse_norms(std::move(dense));
  }

  /// Collective. Gives every rank the sums that only their owners have.
  void share_sums() const {
    if (owners_.empty()) return;
    std::vector<at::Tensor> sums(size());
    for (std::size_t index = 0; index < size(); ++index) sums[index] = stack_.sum(index);
    share_from_owners(group_, sums, owners_, settings_.reduction.bucket_bytes);
  }

  /// Makes its sum the gradient of a parameter, in this object's memory. A 16-bit one is rounded only here.
  void give_gradients(const std::vector<bool>& wanted) {
    std::vector<at::Tensor> rounded, sums;
    for (std::size_t index = 0; index < size(); ++index) {
      if (!wanted[index]) continue;
      auto& gradient = gradients_[index];
      if (sparse_.contains(index)) gradient = sum(index);
      if (!gradient.defined()) gradient = at::empty_like(sum(index), types_[index]);
      parameter(index).mutable_grad() = gradient;
      if (gradient.is_same(sum(index))) continue;
      rounded.push_back(gradient);
      sums.push_back(sum(index));
    }
    copy_all(rounded, sums);
  }

  void take_back_gradients() const {
    for (std::size_t index = 0; index < size(); ++index) {
      auto& gradient = parameter(index).mutable_grad();
      // `zero_grad(false)` keeps the memory, in another tensor.
      if (gradient.defined() && gradients_[index].defined() && gradient.is_alias_of(gradients_[index]))
        gradient.reset();
    }
  }

  /// Takes back the gradients, which the user may have changed, replaced or removed. Notes in `present` which
  /// there were, and returns the new squared norm.
  at::Tensor reread_gradients(std::vector<bool>& present) {
    const at::NoGradGuard no_grad;
    for (std::size_t index = 0; index < size(); ++index) {
      const auto gradient = std::exchange(parameter(index).mutable_grad(), at::Tensor());
      present[index] = gradient.defined();
      if (const auto sparse = sparse_.find(index); sparse != sparse_.end()) {
        sparse->second.replace(gradient);
      } else if (!gradient.is_same(sum(index))) {
        put(index, gradient, 0, 0);
      }
    }
    batch_.push(stack_, 0, 0, {});
    return with_sparse_norms(stack_.squared_norm());
  }

  void scale(double factor) {
    stack_.scale(factor);
    for (const auto& [index, table] : sparse_) table.scale(factor);
  }

  /// True if this rank has sent buckets that the other ranks have yet to answer.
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

  std::size_t size() const { return parameters_.size(); }
  const at::Tensor& parameter(std::size_t index) const { return parameters_[index]; }

  /// On the stack, a sparse table has one value, which stays 0.
  static std::vector<at::Tensor> with_stand_ins(std::vector<at::Tensor> parameters,
                                                const std::vector<std::size_t>& sparse) {
    for (const auto index : sparse) parameters[index] = parameters[index].new_empty({1});
    return parameters;
  }

  at::Tensor with_sparse_norms(at::Tensor squared_norm) const {
    for (const auto& [index, table] : sparse_) squared_norm = squared_norm + table.squared_norm();
    return squared_norm;
  }

  void skip_to(std::int64_t micro_batch) {
    while (next_ < micro_batch) {
      open_leaf({});
      close_leaf();
    }
  }

  void open_leaf(const at::Tensor& zero_weight) {
    const int merges = chains_ ? chains_->merges_after(next_, share_.begin) : depth_;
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
    auto gradient = std::exchange(parameter(index).mutable_grad(), at::Tensor());
    leaf_->used[index] = gradient.defined();
    if (const auto sparse = sparse_.find(index); sparse != sparse_.end())
      sparse->second.add(std::exchange(gradient, {}), leaf_->zero_weight);
    put(index, gradient, depth_, leaf_->merges);
    leaf_->taken[index] = true;
    if (batch_.bytes() >= settings_.reduction.bucket_bytes) push_batch();
  }

  /// Pushes a gradient on the stack. On a GPU, the gradient waits in the batch.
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
    send_ready_buckets();
  }

  void send_ready_buckets() {
    if (next_ + 1 < share_.end || !batch_.empty()) return;
    auto& ready = leaf_->taken_in_order;
    while (ready < size() && leaf_->taken[ready]) ++ready;
    const c10::OptionalStreamGuard on_stream(leaf_->stream);
    exchange_.start_ready_buckets(ready);
  }

  Group group_;
  UpdateSettings settings_;
  std::vector<int> owners_;
  std::vector<at::Tensor> parameters_;
  std::unordered_map<const c10::TensorImpl*, std::size_t> indices_;
  std::map<std::size_t, SparseSum> sparse_;
  GradientStack stack_;
  GradientExchange exchange_;
  std::vector<at::Tensor> gradients_;  ///< The sums in their parameters' types, once they are needed.
  std::vector<at::ScalarType> types_;
  std::deque<GradientHook> hooks_;

  std::optional<StepChains> chains_;  ///< None: this rank adds in sequence.
  Range share_;
  std::int64_t next_ = 0;  ///< The micro-batch to add next.
  int depth_ = 0;          ///< Levels of the stack that are in use.
  GradientBatch batch_;
  std::optional<Leaf> leaf_;
};

}  // namespace lockstep::detail
