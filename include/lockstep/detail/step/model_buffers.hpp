#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/step/model_tensors.hpp>
#include <lockstep/detail/transport/channel.hpp>
#include <lockstep/detail/transport/group_access.hpp>
#include <lockstep/train/model_ref.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Makes buffers that change in forward (BatchNorm, spectral norm, fake quantisation) independent of the
/// layout: every micro-batch starts from the step's buffers, and an update keeps what micro-batch 0 made of
/// them. Averaging instead would corrupt buffers that are constant.
class ModelBuffers {
 public:
  ModelBuffers(Group group, ModelRef model) : group_(std::move(group)) {
    for (auto& [name, buffer] : distinct(model->named_buffers())) {
      names_.push_back(std::move(name));
      live_.push_back(std::move(buffer));
    }
  }

  void begin_pass() {
    if (live_.empty()) return;
    if (first_reshaped() < live_.size()) {
      start_ = make_copy();
      kept_ = make_copy();
    }
    copy(start_.views, live_);
    kept_.bytes.copy_(start_.bytes);
    kept_state_ = Kept::on_owner;
  }

  void end_micro_batch(bool keep) {
    if (live_.empty()) return;
    if (const auto index = first_reshaped(); index < live_.size()) {
      fail<UsageError>(
          "lockstep: forward changed the shape or type of the buffer {}; run one forward before "
          "training, so that it has its final form",
          names_[index]);
    }
    if (keep) copy(kept_.views, live_);
    copy(live_, start_.views);
  }

  /// For a loop that was left in the middle of a micro-batch.
  void put_back() {
    if (!live_.empty() && first_reshaped() == live_.size()) copy(live_, start_.views);
  }

  /// Collective. Fetches the kept buffers from the rank that had micro-batch 0, once a pass.
  Pending start_broadcast(std::int64_t micro_batches) {
    if (kept_state_ != Kept::on_owner) return {};
    kept_state_ = Kept::on_all_ranks;
    if (group_.size() == 1) return {};
    const auto owner = static_cast<int>(divide_up(group_.size(), micro_batches) - 1);
    return step_channel(group_).broadcast(kept_.bytes, owner);
  }

  /// For the model's own update, which has the last word on the pass.
  void commit(bool applied) {
    if (applied && (kept_state_ == Kept::on_all_ranks || kept_state_ == Kept::rejected))
      copy(live_, kept_.views);
    if (!applied && kept_state_ == Kept::accepted) copy(live_, start_.views);
    kept_state_ = Kept::none;
  }

  /// Collective. For another model's update: the first after a pass decides, until this model has its own.
  void follow(std::int64_t micro_batches, bool applied) {
    start_broadcast(micro_batches).wait();
    if (kept_state_ != Kept::on_all_ranks) return;
    if (applied) copy(live_, kept_.views);
    kept_state_ = applied ? Kept::accepted : Kept::rejected;
  }

 private:
  enum class Kept { none, on_owner, on_all_ranks, accepted, rejected };

  struct Copy {
    at::Tensor bytes;
    std::vector<at::Tensor> views;
  };

  static void copy(const std::vector<at::Tensor>& to, const std::vector<at::Tensor>& from) {
    const at::NoGradGuard no_grad;
    at::_foreach_copy_(to, from);
  }

  std::size_t first_reshaped() const {
    std::size_t index = 0;
    while (index < start_.views.size() && start_.views[index].sizes() == live_[index].sizes() &&
           start_.views[index].dtype() == live_[index].dtype()) {
      ++index;
    }
    return index;
  }

  Copy make_copy() const {
    constexpr std::int64_t alignment = 16;
    const auto size_of = [](const at::Tensor& buffer) { return buffer.numel() * buffer.element_size(); };
    std::vector<std::int64_t> offsets{0};
    for (const auto& buffer : live_)
      offsets.push_back(divide_up(offsets.back() + size_of(buffer), alignment) * alignment);

    Copy copy{at::zeros(offsets.back(), at::TensorOptions(group_.device()).dtype(at::kByte)), {}};
    for (std::size_t index = 0; index < live_.size(); ++index) {
      const auto& buffer = live_[index];
      const auto bytes = copy.bytes.narrow(0, offsets[index], size_of(buffer));
      copy.views.push_back(bytes.view(buffer.scalar_type()).view(buffer.sizes()));
    }
    return copy;
  }

  Group group_;
  std::vector<std::string> names_;
  std::vector<at::Tensor> live_;
  Copy start_;  ///< As the pass found them.
  Copy kept_;   ///< As micro-batch 0 left them.
  Kept kept_state_ = Kept::none;
};

}  // namespace lockstep::detail
