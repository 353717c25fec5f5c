#pragma once

#include <lockstep/core/detail/math.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/zeros.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <span>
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
    const auto view = [&](int level) -> const at::Tensor& { return levels_[level].views[parameter]; };
    if (gradient.defined()) {
      const auto dense = gradient.layout() == at::kStrided ? gradient : gradient.to_dense();
      merges == 0 ? copy(view(depth), dense) : add(view(depth - 1), dense);
    } else if (merges == 0) {
      const auto& [arena, range] = slots_[parameter];
      arenas(depth)[arena].slice(0, range.begin, range.end).fill_(-0.0);
    }
    for (int level = depth - 1; level > depth - merges; --level) add(view(level - 1), view(level));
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

/// Gradients of one micro-batch that go on a GradientStack together. On a GPU a launch costs more than a
/// small tensor's arithmetic, so neighbours in an arena share their operators. The bits are those of `push`.
class GradientBatch {
 public:
  /// `gradient` is dense, or absent.
  void add(std::size_t parameter, at::Tensor gradient) {
    if (gradient.defined()) bytes_ += static_cast<std::int64_t>(gradient.nbytes());
    entries_.push_back({parameter, std::move(gradient)});
  }

  bool empty() const { return entries_.empty(); }
  std::int64_t bytes() const { return bytes_; }

  /// Empties the batch. If `zero_weight`, a boolean on the device, holds, all gradients count as absent.
  void push(const GradientStack& stack, int depth, int merges, const at::Tensor& zero_weight) {
    auto entries = std::exchange(entries_, {});
    bytes_ = 0;
    const auto slot = [&](const Entry& entry) { return stack.slots()[entry.parameter]; };
    std::ranges::sort(entries, {},
                      [&](const Entry& entry) { return std::pair(slot(entry).arena, entry.parameter); });
    for (auto first = entries.begin(); first != entries.end();) {
      auto last = std::adjacent_find(first, entries.end(), [&](const Entry& entry, const Entry& next) {
        return !GradientStack::are_neighbours(slot(entry), slot(next));
      });
      if (last == entries.end()) --last;
      const Neighbours neighbours{
          stack, {first, last + 1}, slot(*first).arena, {slot(*first).range.begin, slot(*last).range.end}};
      neighbours.push(depth, merges, zero_weight);
      first = last + 1;
    }
  }

 private:
  struct Entry {
    std::size_t parameter;
    at::Tensor gradient;
  };

  struct Neighbours {
    const GradientStack& stack;
    std::span<const Entry> entries;
    std::size_t arena;
    Range range;

    void push(int depth, int merges, const at::Tensor& zero_weight) const {
      const auto is_plain = [&](const Entry& entry) {
        return !entry.gradient.defined() || entry.gradient.dtype() == stack.sum(entry.parameter).dtype();
      };
      if (merges == 0) {
        write(flat(depth), zero_weight, [&](std::size_t parameter) { return stack.sum(parameter, depth); });
      } else if (!zero_weight.defined() && std::ranges::all_of(entries, is_plain)) {
        for (const auto& [type, lists] :
             by_type([&](std::size_t index) { return stack.sum(index, depth - 1); }))
          at::_foreach_add_(lists.first, lists.second);
      } else {
        // A batched addition can neither mask nor convert.
        const auto staged = flat(0).new_empty({range.size()}).fill_(-0.0);
        write(
            staged, zero_weight,
            [&](std::size_t parameter) { return stack.view_in(staged, range.begin, parameter); },
            /*is_clear=*/true);
        flat(depth - 1).add_(staged);
      }
      for (int level = depth - 1; level > depth - merges; --level) flat(level - 1).add_(flat(level));
    }

    at::Tensor flat(int level) const { return stack.arenas(level)[arena].slice(0, range.begin, range.end); }

    using ViewOf = c10::function_ref<at::Tensor(std::size_t parameter)>;
    using Lists = std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>;

    /// The targets and the gradients. A list of mixed types would be launched tensor by tensor.
    std::map<at::ScalarType, Lists> by_type(ViewOf target) const {
      std::map<at::ScalarType, Lists> lists;
      for (const auto& [parameter, gradient] : entries) {
        if (!gradient.defined()) continue;
        lists[gradient.scalar_type()].first.push_back(target(parameter));
        lists[gradient.scalar_type()].second.push_back(gradient);
      }
      return lists;
    }

    void write(const at::Tensor& whole, const at::Tensor& zero_weight, ViewOf part,
               bool is_clear = false) const {
      const auto is_absent = [](const Entry& entry) { return !entry.gradient.defined(); };
      if (!is_clear && std::ranges::any_of(entries, is_absent)) whole.fill_(-0.0);
      for (const auto& [type, lists] : by_type(part)) at::_foreach_copy_(lists.first, lists.second);
      if (zero_weight.defined()) whole.masked_fill_(zero_weight, -0.0);
    }
  };

  std::vector<Entry> entries_;
  std::int64_t bytes_ = 0;
};

}  // namespace lockstep::detail
