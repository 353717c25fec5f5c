#pragma once

#include <lockstep/comm/detail/c10d.hpp>
#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/job_store.hpp>
#include <lockstep/comm/detail/watchdog.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A Channel over one c10d backend. Gloo is only ever given host memory: GPU tensors are copied there and
/// back, which lets several ranks share a GPU.
class BackendChannel final : public Channel {
 public:
  BackendChannel(BackendPtr backend, ChannelId id, std::shared_ptr<Watchdog> watchdog)
      : backend_(std::move(backend)), on_host_(is_gloo(*backend_)), id_(id), watchdog_(std::move(watchdog)) {
    watchdog_->register_backend(backend_);
  }

  bool is_nccl() const override { return !on_host_; }
  std::int64_t begun() const override { return begun_; }

  void require_sound() const override {
    require<UsageError>(
        watchdog_ != nullptr,
        "Group: the job is over; use a group only inside launch's body, or while its connection is open");
    watchdog_->throw_if_failed();
  }

  bool has_failed() const override { return watchdog_ != nullptr && watchdog_->has_failed(); }

  std::function<bool()> fence(c10::Device device) override {
    if (on_host_) return {};
    return [watchdog = watchdog_, fence = watchdog_->fences().place(device)] {
      return watchdog->fences().has_cleared(*fence);
    };
  }

  using Channel::all_reduce;

  Pending all_reduce(const at::Tensor& tensor, Reduce reduce) override {
    if (tensor.numel() == 0) return {};
    c10d::AllreduceOptions options;
    if (reduce == Reduce::min) options.reduceOp = c10d::ReduceOp::MIN;
    if (reduce == Reduce::max) options.reduceOp = c10d::ReduceOp::MAX;
    std::vector<at::Tensor> staged{stage(tensor)};
    return start(tensor, staged[0], [&] { return backend_->allreduce(staged, options); });
  }

  Pending broadcast(const at::Tensor& tensor, int root) override {
    if (tensor.numel() == 0) return {};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    const auto target = as_bytes(tensor);
    std::vector<at::Tensor> staged{stage(target)};
    return start(target, staged[0], [&] { return backend_->broadcast(staged, options); });
  }

  Pending all_gather(const at::Tensor& out, const at::Tensor& in) override {
    if (in.numel() == 0) return {};
    const auto target = as_bytes(out);
    auto staged_out = stage_output(target);
    auto staged_in = stage(as_bytes(in));
    return start(target, staged_out, [&] { return start_all_gather(*backend_, staged_out, staged_in); });
  }

  Pending all_to_all(const at::Tensor& out, const at::Tensor& in, std::vector<std::int64_t> out_splits,
                     std::vector<std::int64_t> in_splits) override {
    auto staged_out = stage_output(out);
    auto staged_in = stage(in);
    return start(out, staged_out, [&] {
      return on_host_ ? start_all_to_all(*backend_, staged_out, staged_in, out_splits, in_splits)
                      : start_sends_and_receives(*backend_, out, in, out_splits, in_splits);
    });
  }

  /// Collective, before any other on NCCL. The watchdog times it, since it may block while NCCL connects.
  void bind_to(c10::Device gpu) {
    begun_ = watchdog_->collectives().begin(id_);
    diagnosed(*watchdog_, [&] { bind_nccl(*backend_, gpu); });
    watchdog_->collectives().end(id_, begun_);
  }

  /// Handles to the group may outlive the job. From here on their collectives throw.
  void close() {
    backend_.reset();
    watchdog_.reset();
  }

 private:
  /// The backends move bytes of any type, but know only some types.
  static at::Tensor as_bytes(const at::Tensor& tensor) {
    if (tensor.scalar_type() == at::kByte) return tensor;
    return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
  }

  at::Tensor stage(const at::Tensor& tensor) const {
    return on_host_ && !tensor.is_cpu() ? tensor.cpu() : tensor;
  }

  at::Tensor stage_output(const at::Tensor& tensor) const {
    return on_host_ && !tensor.is_cpu() ? at::empty({tensor.numel()}, tensor.scalar_type()) : tensor;
  }

  template <class Begin>
  Pending start(const at::Tensor& target, const at::Tensor& staged, const Begin& begin) {
    require_sound();
    begun_ = watchdog_->collectives().begin(id_);
    WorkPtr work;
    diagnosed(*watchdog_, [&] { work = begin(); });
    watchdog_->collectives().attach(id_, begun_, work, is_nccl());
    const auto done = [work, on_host = on_host_] { return on_host && work->isCompleted(); };
    return Pending(
        done, [watchdog = watchdog_, work, target, staged, on_host = on_host_, id = id_, number = begun_] {
          if (on_host && id != ChannelId::host) stay_awake_for(*work);
          diagnosed(*watchdog, [&] { work->wait(); });
          if (on_host) watchdog->collectives().end(id, number);
          if (!staged.is_same(target)) target.copy_(staged);
        });
  }

  /// Waking a core that went to sleep takes longer than a small collective does. Yielding leaves it to Gloo's
  /// threads.
  static void stay_awake_for(c10d::Work& work) {
    const auto limit = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    while (!work.isCompleted() && std::chrono::steady_clock::now() < limit) std::this_thread::yield();
  }

  template <class Call>
  static void diagnosed(Watchdog& watchdog, const Call& call) {
    try {
      call();
    } catch (const std::exception& error) {
      throw GroupError(watchdog.explain(message_of(error)).text);
    }
  }

  BackendPtr backend_;
  bool on_host_;
  ChannelId id_;
  std::int64_t begun_ = 0;
  std::shared_ptr<Watchdog> watchdog_;
};

}  // namespace lockstep::detail
