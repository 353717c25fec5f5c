#pragma once

#include <lockstep/core/detail/math.hpp>

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Partial sums of a model's gradients, in flat buffers that we own: autograd's own tensors may be shared
/// or expanded. Each level of the stack has one buffer, or arena, per element type; 16-bit gradients are
/// summed in fp32. Where a value lies in an arena does not depend on the number of ranks; only the unused
/// tail does.
class GradientStack {
 public:
  static constexpr std::int64_t norm_chunk = 1024;

  /// Where a parameter's gradient lies, in real numbers.
  struct Slot {
    std::size_t arena;
    Range range;
  };

  GradientStack(std::vector<at::Tensor> parameters, int ranks)
      : parameters_(std::move(parameters)), ranks_(ranks) {
    for (const auto& parameter : parameters_) {
      const auto real = c10::toRealValueType(parameter.scalar_type());
      const auto options = parameter.options().dtype(real == at::kDouble ? real : at::kFloat);
      auto arena = std::ranges::find(arenas_, options.dtype(), [](auto& it) { return it.options.dtype(); });
      if (arena == arenas_.end()) arena = arenas_.insert(arena, {options, 0});
      const auto end = arena->size + parameter.numel() * (parameter.is_complex() ? 2 : 1);
      slots_.push_back({static_cast<std::size_t>(arena - arenas_.begin()), {arena->size, end}});
      arena->size = round_up(end, alignment);
    }
    for (auto& arena : arenas_) arena.size = round_up(arena.size, norm_chunk);
    reserve(1);
  }

  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const std::vector<Slot>& slots() const { return slots_; }
  /// The flat buffers of one level. The number of ranks divides each one's length.
  const std::vector<at::Tensor>& arenas(int level = 0) const { return levels_[level].arenas; }
  /// A parameter's partial sum, with the parameter's own strides, which fused optimizers assume.
  const at::Tensor& sum(std::size_t parameter, int level = 0) const {
    return levels_[level].views[parameter];
  }

  /// The same view in `flat`, which stands for the parameter's arena from `offset` on.
  at::Tensor view_in(const at::Tensor& flat, std::int64_t offset, std::size_t index) const {
    const auto& parameter = parameters_[index];
    const auto range = slots_[index].range;
    auto own = flat.slice(0, range.begin - offset, range.end - offset);
    if (parameter.is_complex()) own = at::view_as_complex(own.view({parameter.numel(), 2}));
    return parameter.is_non_overlapping_and_dense() ? own.as_strided(parameter.sizes(), parameter.strides())
                                                    : own.view(parameter.sizes());
  }

  /// True if nothing but a gap of zeros lies between two slots.
  static bool are_neighbours(const Slot& first, const Slot& second) {
    return first.arena == second.arena && round_up(first.range.end, alignment) == second.range.begin;
  }

  void reserve(int levels) {
    while (std::ssize(levels_) < levels) levels_.push_back(make_level());
  }

  /// Pushes a gradient on a stack of `depth` levels, then adds the top two levels `merges` times.
  /// An absent gradient counts as -0.0, the one value that changes no bit of what it is added to.
  void push(std::size_t parameter, const at::Tensor& gradient, int depth, int merges) {
    if (gradient.defined()) {
      const auto dense = gradient.layout() == at::kStrided ? gradient : gradient.to_dense();
      merges == 0 ? copy(sum(parameter, depth), dense) : add(sum(parameter, depth - 1), dense);
    } else if (merges == 0) {
      const auto& [arena, range] = slots_[parameter];
      arenas(depth)[arena].slice(0, range.begin, range.end).fill_(-0.0);
    }
    merge_levels(parameter, depth, merges);
  }

  /// True if `push_scaled` takes this gradient, which is then too large to stay in the cache.
  bool can_push_scaled(std::size_t parameter, const at::Tensor& gradient, const at::Tensor& factor) const {
    return gradient.is_cpu() && gradient.numel() >= cache_block &&
           gradient.dtype() == sum(parameter).dtype() && gradient.dtype() == factor.dtype() &&
           gradient.is_contiguous() && sum(parameter).is_contiguous();
  }

  /// Has the bits of a `push` of `gradient * factor`, but passes over the gradient's memory only once. One
  /// fused multiply-add would round a leaf by whether it is the first on its rank.
  void push_scaled(std::size_t parameter, const at::Tensor& gradient, const at::Tensor& factor, int depth,
                   int merges) {
    if (merges == 0) {
      auto target = sum(parameter, depth);
      at::mul_out(target, gradient, factor);
      return;
    }
    const auto block = cache_block * at::get_num_threads();
    const auto sources = gradient.view(-1).split(block),
               targets = sum(parameter, depth - 1).view(-1).split(block);
    auto scaled = gradient.new_empty({block});
    for (std::size_t index = 0; index < sources.size(); ++index) {
      scaled.resize_as_(sources[index]);
      targets[index].add_(at::mul_out(scaled, sources[index], factor));
    }
    merge_levels(parameter, depth, merges);
  }

  /// The squared norm of the bottom level, as a double on the device. One single-precision norm of 50M values
  /// is 0.4% off, so it is taken in fixed chunks. `complete` may correct the norms of an arena's chunks.
  at::Tensor squared_norm(
      const std::function<void(std::size_t arena, const at::Tensor& norms)>& complete = {}) const {
    at::Tensor total;
    for (std::size_t index = 0; index < arenas_.size(); ++index) {
      const auto chunks =
          arenas()[index].as_strided({arenas_[index].size / norm_chunk, norm_chunk}, {norm_chunk, 1});
      auto norms = at::linalg_vector_norm(chunks, 2, {1}, false);
      if (complete) complete(index, norms);
      norms = norms.to(at::kDouble);
      total = total.defined() ? total.add(norms.dot(norms)) : norms.dot(norms);
    }
    return total;
  }

  /// The factor must be finite, or the gaps between slots would not stay zero.
  void scale(double factor) {
    if (factor == 1) return;
    for (const auto& arena : arenas()) arena.mul_(factor);
  }

 private:
  static constexpr std::int64_t alignment = 16;

  /// Below this many values, calling an operator costs more than the arithmetic.
  static constexpr std::int64_t small_tensor = 8192;

  /// So many values stay in a core's own cache from one operator to the next.
  static constexpr std::int64_t cache_block = 65536;

  struct Arena {
    at::TensorOptions options;
    std::int64_t size;
  };
  struct Level {
    std::vector<at::Tensor> arenas;
    std::vector<at::Tensor> views;
  };

  static std::int64_t round_up(std::int64_t value, std::int64_t unit) {
    return divide_up(value, unit) * unit;
  }

  Level make_level() const {
    Level level;
    for (const auto& [options, size] : arenas_)
      level.arenas.push_back(at::zeros(round_up(size, ranks_), options));
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      // Not a view in autograd's eyes, since `zero_grad` cannot detach those.
      level.views.push_back(view_in(level.arenas[slots_[index].arena], 0, index).variable_data());
    }
    return level;
  }

  void merge_levels(std::size_t parameter, int depth, int merges) const {
    for (int level = depth - 1; level > depth - merges; --level)
      add(sum(parameter, level - 1), sum(parameter, level));
  }

  static bool is_small_and_alike(const at::Tensor& to, const at::Tensor& from) {
    return to.numel() > 0 && to.numel() <= small_tensor && to.is_cpu() && to.scalar_type() == at::kFloat &&
           from.scalar_type() == at::kFloat && to.strides() == from.strides() && !from.is_neg();
  }

  static void copy(const at::Tensor& to, const at::Tensor& from) {
    if (is_small_and_alike(to, from)) {
      std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
    } else {
      to.copy_(from);
    }
  }

  /// Plain addition gives the same bits by either route.
  static void add(const at::Tensor& to, const at::Tensor& from) {
    if (is_small_and_alike(to, from)) {
      add_floats(to.mutable_data_ptr<float>(), from.const_data_ptr<float>(), to.numel());
    } else {
      to.add_(from);
    }
  }

  /// Adds in blocks of a fixed length, which compilers vectorise at -O2.
  static void add_floats(float* __restrict to, const float* __restrict from, std::int64_t count) {
    std::int64_t index = 0;
    for (; index + alignment <= count; index += alignment) {
      for (std::int64_t lane = 0; lane < alignment; ++lane) to[index + lane] += from[index + lane];
    }
    for (; index < count; ++index) to[index] += from[index];
  }

  std::vector<at::Tensor> parameters_;
  int ranks_;
  std::vector<Arena> arenas_;
  std::vector<Slot> slots_;
  std::vector<Level> levels_;
};

}  // namespace lockstep::detail
