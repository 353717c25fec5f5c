#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/plan/permutation.hpp>
#include <lockstep/plan/pytorch_order.hpp>

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

enum class Order {
  keyed,    ///< The order that `Run` uses. Needs no memory.
  pytorch,  ///< Python's `DistributedSampler`, index for index. Holds 4 bytes a sample on every rank.
};

namespace detail {

/// The index at each position of one epoch. Positions past the end start over.
class EpochOrder {
 public:
  EpochOrder(std::int64_t size, std::uint64_t seed, std::int64_t epoch, bool shuffle, Order order)
      : keyed_(size, derive_seed(seed, Purpose::shuffle, epoch)),
        table_seed_(seed + static_cast<std::uint64_t>(epoch)),
        shuffle_(shuffle),
        order_(order) {}

  void fill(std::int64_t position, std::span<std::int64_t> out, std::int64_t stride) {
    const auto size = keyed_.size();
    if (shuffle_ && order_ == Order::pytorch && table_.empty()) table_ = pytorch_order(size, table_seed_);
    while (!out.empty()) {
      position %= size;
      const auto count = std::min(std::ssize(out), divide_up(size - position, stride));
      const auto part = out.first(static_cast<std::size_t>(count));
      if (shuffle_ && order_ == Order::keyed) {
        keyed_.fill(position, part, stride);
        position += count * stride;
      } else {
        for (auto& index : part) {
          index = shuffle_ ? table_[static_cast<std::size_t>(position)] : position;
          position += stride;
        }
      }
      out = out.subspan(part.size());
    }
  }

 private:
  Permutation keyed_;
  std::uint64_t table_seed_;
  std::vector<std::uint32_t> table_;
  bool shuffle_;
  Order order_;
};

}  // namespace detail
}  // namespace lockstep
