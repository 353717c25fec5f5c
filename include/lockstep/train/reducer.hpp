#pragma once

#include <lockstep/train/gradient_exchange.hpp>

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <vector>

namespace lockstep {

/// How gradients travel. Under full determinism neither option changes a bit of the result.
struct ReductionOptions {
  /// Sends finished buckets while the last backward still runs. Needs one backward to reach a parameter
  /// once, which a backward started inside another (activation checkpointing) may not do.
  bool overlap = true;
  std::int64_t bucket_bytes = std::int64_t{16} << 20;
};

namespace detail {

/// Sums the gradients of a step's micro-batches, first on this rank and then across ranks.
class Reducer {
 public:
  /// `parameters` are distinct, need gradients, and come in the order in which backward should reach them.
  Reducer(const Group& group, std::vector<at::Tensor> parameters, const ReductionOptions& options, bool exact)
      : group_(group),
        exact_(exact),
        stack_(std::move(parameters), group.size()),
        exchange_(group, stack_, options.bucket_bytes, exact),
        hooked_(options.overlap) {
    for (std::size_t index = 0; hooked_ && index < size(); ++index) {
      torch::autograd::impl::set_post_acc_grad_hooks(parameter(index), std::make_unique<Hook>(*this, index));
    }
  }
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer() {
    for (std::size_t index = 0; hooked_ && index < size(); ++index) {
      torch::autograd::impl::set_post_acc_grad_hooks(parameter(index), nullptr);
    }
  }

  GradientStack& stack() { return stack_; }
  /// Which parameters this rank has had a gradient for since `begin`.
  const std::vector<bool>& used() const { return used_; }

  void begin(std::int64_t micro_batches) {
    tree_ = SumTree(micro_batches);
    share_ = share_of(micro_batches, group_.rank(), group_.size());
    next_ = share_.begin;
    depth_ = 0;
    in_backward_ = false;
    used_.assign(size(), false);
    exchange_.begin(micro_batches);
  }

  /// Adds the gradients that `backward` leaves on the parameters. Micro-batches come in rising order, and
  /// those left out count as having none. They also do if `void_if`, a boolean on the device, holds.
  void add(std::int64_t micro_batch, std::invocable auto&& backward, const at::Tensor& void_if = {}) {
    skip_to(micro_batch);
    void_if_ = void_if;
    open_leaf();
    in_backward_ = true;
    backward();
    in_backward_ = false;
    close_leaf();
  }

  /// Collective. Starts whatever has not been sent yet.
  void start_exchange() {
    require<UsageError>(!in_backward_,
                        "update: a backward of this step failed, so its gradients are partial; "
                        "let the error end the run, and resume from a checkpoint");
    skip_to(share_.end);
    if (depth_ == 0) {
      for (const auto& arena : stack_.arenas()) arena.fill_(-0.0);
    }
    exchange_.start_all_buckets();
  }

  /// Collective. Afterwards the bottom of the stack holds the step's sum.
  void finish_exchange() { exchange_.finish(); }

 private:
  /// Takes each gradient as soon as it is complete, while it is still in the cache.
  class Hook : public torch::autograd::PostAccumulateGradHook {
   public:
    Hook(Reducer& reducer, std::size_t index) : reducer_(reducer), index_(index) {}
    void operator()(const at::Tensor&) override { reducer_.on_gradient(index_); }

   private:
    Reducer& reducer_;
    std::size_t index_;
  };

  std::size_t size() const { return stack_.parameters().size(); }
  const at::Tensor& parameter(std::size_t index) const { return stack_.parameters()[index]; }

  void skip_to(std::int64_t micro_batch) {
    while (next_ < micro_batch) {
      open_leaf();
      close_leaf();
    }
  }

  void open_leaf() {
    merges_ = exact_ ? tree_.merges_after({next_, next_ + 1}, share_.begin) : depth_;
    if (merges_ == 0) stack_.reserve(depth_ + 1);
    taken_.assign(size(), false);
    taken_in_order_ = 0;
  }

  void close_leaf() {
    for (std::size_t index = 0; index < size(); ++index) {
      if (!taken_[index]) take(index);
    }
    void_if_.reset();
    depth_ += 1 - merges_;
    ++next_;
  }

  void take(std::size_t index) {
    auto gradient = std::exchange(parameter(index).mutable_grad(), at::Tensor());
    if (gradient.defined()) {
      used_[index] = true;
      if (void_if_.defined()) gradient = gradient.to_dense().masked_fill(void_if_, -0.0);
    }
    stack_.push(index, gradient, depth_, merges_);
    taken_[index] = true;
  }

  void on_gradient(std::size_t index) {
    if (!in_backward_) return;
    require<UsageError>(!taken_[index],
                        "backward: one parameter got two gradients, as happens when a backward starts "
                        "another; set reduction.overlap to false");
    take(index);
    if (next_ + 1 < share_.end) return;
    while (taken_in_order_ < size() && taken_[taken_in_order_]) ++taken_in_order_;
    exchange_.start_ready_buckets(taken_in_order_);
  }

  Group group_;
  bool exact_;
  GradientStack stack_;
  GradientExchange exchange_;
  bool hooked_;

  SumTree tree_{1};
  Range share_;
  std::int64_t next_ = 0;  ///< The micro-batch being added.
  int depth_ = 0;
  std::vector<bool> used_;

  bool in_backward_ = false;
  int merges_ = 0;
  at::Tensor void_if_;
  std::vector<bool> taken_;
  std::size_t taken_in_order_ = 0;
};

}  // namespace detail
}  // namespace lockstep
