#pragma once

#include <ATen/ops/empty.h>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/train/detail/buffer_kinds.hpp>
#include <lockstep/train/detail/reducer.hpp>
#include <lockstep/train/detail/update_settings.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Combines what the micro-batches of all ranks did to some buffers. Their changes are one row of doubles,
/// which is summed as a gradient is.
class BufferMean {
 public:
  /// `chosen` are indices into `kinds.changing`, as are those of all lists of values below.
  BufferMean(const Group& group, UpdateSettings settings, const BufferKinds& kinds,
             const std::vector<std::size_t>& chosen)
      : options_(at::TensorOptions(group.device()).dtype(at::kDouble)) {
    for (const auto index : chosen) {
      const auto& [name, buffer] = kinds.changing[index];
      const auto rule = std::ranges::count(kinds.summed, index) > 0         ? summed
                        : buffer.is_floating_point() || buffer.is_complex() ? averaged
                                                                            : alike;
      members_[rule].push_back({index, name, buffer.numel() * (buffer.is_complex() ? 2 : 1)});
      sizes_[rule] += members_[rule].back().size;
    }
    settings.reduction.overlap = false;
    row_ = at::empty({sizes_[averaged] + 2 * sizes_[alike] + sizes_[summed] + 2}, options_);
    reducer_ = std::make_unique<Reducer>(group, std::vector{row_}, settings, std::vector<int>());
  }

  void begin(const std::vector<at::Tensor>& start, std::optional<std::int64_t> micro_batches) {
    for (const auto rule : {averaged, alike, summed}) start_[rule] = flat(start, rule);
    // An observer's least and greatest start at infinity.
    base_ = start_[averaged].nan_to_num(0, 0, 0);
    must_be_alike_ = micro_batches.has_value();
    reducer_->begin(micro_batches);
  }

  /// A micro-batch whose weight is 0 counts only towards the summed buffers.
  void add(std::int64_t micro_batch, const std::vector<at::Tensor>& values, const at::Tensor& weight) {
    const auto counts = weight > 0;
    const auto change = ((flat(values, alike) - start_[alike]) * counts).to(at::kDouble);
    const auto row =
        at::cat({at::where(counts, (flat(values, averaged) - base_) * weight, 0), change, change.square(),
                 flat(values, summed) - start_[summed], weight.view(1), counts.to(at::kDouble).view(1)});
    reducer_->add(micro_batch, [&] { row_.mutable_grad() = row; });
  }

  /// Collective. Puts the results at their indices in `results`, in the types and shapes of `start`.
  void finish(const std::vector<at::Tensor>& start, std::vector<at::Tensor>& results) {
    reducer_->start_exchange();
    reducer_->finish_exchange();
    const auto sums = reducer_->sum(0).split_with_sizes(
        {sizes_[averaged], sizes_[alike], sizes_[alike], sizes_[summed], 1, 1});
    const auto mean = sums[0] / sums[4], count = sums[5].clamp_min(1);
    const auto is_kept = (sums[4] == 0) | ((mean == 0) & start_[averaged].isfinite());
    if (must_be_alike_ && sizes_[alike] > 0) require_alike(sums[2] * count > sums[1].square() * (1 + 1e-12));
    spread(at::where(is_kept, start_[averaged], base_ + mean), averaged, start, results);
    spread(start_[alike] + (sums[1] / count).round().to(at::kLong), alike, start, results);
    spread(start_[summed] + sums[3], summed, start, results);
  }

 private:
  enum Rule { averaged, alike, summed };

  struct Member {
    std::size_t index;
    std::string name;
    std::int64_t size;
  };

  at::Tensor flat(const std::vector<at::Tensor>& values, Rule rule) const {
    const auto type = rule == alike ? at::kLong : at::kDouble;
    std::vector<at::Tensor> parts;
    for (const auto& member : members_[rule]) {
      const auto& value = values[member.index];
      parts.push_back((value.is_complex() ? at::view_as_real(value) : value).reshape(-1));
    }
    if (parts.empty()) return at::empty({0}, options_.dtype(type));
    const auto is_other = [&](const at::Tensor& part) { return part.dtype() != parts[0].dtype(); };
    if (std::ranges::any_of(parts, is_other))
      std::ranges::transform(parts, parts.begin(), [&](const auto& part) { return part.to(type); });
    return at::cat(parts).to(type);
  }

  void spread(const at::Tensor& row, Rule rule, const std::vector<at::Tensor>& start,
              std::vector<at::Tensor>& results) const {
    at::Tensor typed;
    std::int64_t offset = 0;
    for (const auto& [index, name, size] : members_[rule]) {
      const auto type = c10::toRealValueType(start[index].scalar_type());
      if (!typed.defined() || typed.scalar_type() != type) typed = row.to(type);
      const auto part = typed.narrow(0, std::exchange(offset, offset + size), size);
      results[index] = (start[index].is_complex() ? at::view_as_complex(part.clone().view({-1, 2})) : part)
                           .view(start[index].sizes());
    }
  }

  /// Only the first look waits for a device. Later flags are read one step on, after that step's own wait.
  void require_alike(const at::Tensor& varies) {
    if (varies.is_cpu() || !queued_flags_.defined()) require_none(varies.cpu());
    if (varies.is_cpu()) return;
    if (queued_flags_.defined()) {
      require_none(queued_flags_);
    } else {
      queued_flags_ = at::empty(varies.sizes(), at::TensorOptions(at::kBool).pinned_memory(true));
    }
    queued_flags_.copy_(varies, /*non_blocking=*/true);
  }

  void require_none(const at::Tensor& flags) const {
    const auto* next = flags.const_data_ptr<bool>();
    for (const auto& [index, name, size] : members_[alike]) {
      require<UsageError>(
          std::count(next, next + size, true) == 0,
          "lockstep: the micro-batches of a step changed the buffer {} in different ways, and its type has "
          "no mean; declare it summed in BufferOptions, or make it floating-point",
          name);
      next += size;
    }
  }

  at::TensorOptions options_;
  std::array<std::vector<Member>, 3> members_;
  std::array<std::int64_t, 3> sizes_{};
  std::array<at::Tensor, 3> start_;
  at::Tensor base_;
  at::Tensor row_;
  at::Tensor queued_flags_;
  std::unique_ptr<Reducer> reducer_;
  bool must_be_alike_ = true;
};

}  // namespace lockstep::detail
