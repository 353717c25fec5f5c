#pragma once

#include <lockstep/comm/options.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A collective under way. Dropping it neither waits nor cancels.
class [[nodiscard]] Pending {
 public:
  Pending() = default;
  Pending(std::function<bool()> done, std::function<void()> finish)
      : done_(std::move(done)), finish_(std::move(finish)) {}
  Pending(Pending&& other) noexcept { *this = std::move(other); }
  Pending& operator=(Pending&& other) noexcept {
    done_ = std::exchange(other.done_, nullptr);
    finish_ = std::exchange(other.finish_, nullptr);
    return *this;
  }

  /// True if `wait` is known to depend on no other rank. NCCL is never asked.
  bool done() const { return !done_ || done_(); }

  /// Throws a GroupError that names the cause if the job fails first. On NCCL only the stream waits.
  void wait() {
    done_ = nullptr;
    if (finish_) std::exchange(finish_, nullptr)();
  }

 private:
  std::function<bool()> done_;
  std::function<void()> finish_;
};

/// Asynchronous collectives on contiguous 1-D tensors that own their memory. They run in the order of the
/// calls, which may come from any one thread at a time. Nothing checks that the ranks' calls match.
class Channel {
 public:
  Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  /// On NCCL the collectives are kernels, and a first use of each kind waits for the other ranks.
  virtual bool is_nccl() const = 0;
  virtual std::int64_t begun() const = 0;
  /// Throws GroupError if the job has failed. An aborted kernel of NCCL's ends as if all were well, so call
  /// this between the host's wait and any use of the results.
  virtual void require_sound() const = 0;
  virtual bool has_failed() const = 0;
  /// Returns a test of whether all that `device` has been given so far has ended, before any rank can have
  /// aborted NCCL. The test may wait for some seconds, and only the latest can succeed. Empty on Gloo.
  virtual std::function<bool()> fence(c10::Device device) = 0;

  Pending all_reduce(const at::Tensor& tensor) { return all_reduce(tensor, Reduce::sum); }
  virtual Pending all_reduce(const at::Tensor& tensor, Reduce reduce) = 0;
  virtual Pending broadcast(const at::Tensor& tensor, int root) = 0;
  /// `in` has the same size on every rank. It may be this rank's part of `out`.
  virtual Pending all_gather(const at::Tensor& out, const at::Tensor& in) = 0;
  /// The splits count elements, by rank, and may be 0.
  virtual Pending all_to_all(const at::Tensor& out, const at::Tensor& in,
                             std::vector<std::int64_t> out_splits, std::vector<std::int64_t> in_splits) = 0;
};

}  // namespace lockstep::detail
