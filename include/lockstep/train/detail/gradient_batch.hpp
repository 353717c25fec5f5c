#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/train/detail/gradient_stack.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace lockstep::detail {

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
