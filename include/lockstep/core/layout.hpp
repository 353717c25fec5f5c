#pragma once

#include <lockstep/core/error.hpp>

#include <cstdint>
#include <string_view>

namespace lockstep {

/// Who computes a run. Data is shared out among replicas: whole copies of the model.
struct Layout {
  int rank = 0;
  int world_size = 1;
  /// Ranks that hold one model between them (tensor times pipeline parallel size). They get the same batch.
  int ranks_per_replica = 1;
  /// How many consecutive ranks belong to one replica before the next replica's begin. 0 means all of
  /// them; with Megatron's order (tensor, data, pipeline) it is the tensor parallel size.
  int replica_stride = 0;

  int replicas() const { return world_size / ranks_per_replica; }
  int replica() const {
    return rank / (replica_stride > 0 ? replica_stride : ranks_per_replica) % replicas();
  }

  bool operator==(const Layout&) const = default;
};

namespace detail {

inline void validate(const Layout& layout, std::string_view who) {
  require(layout.world_size >= 1, "{}: world_size is {}; give 1 or more", who, layout.world_size);
  require(layout.rank >= 0 && layout.rank < layout.world_size, "{}: rank is {}; give 0 to {}", who,
          layout.rank, layout.world_size - 1);
  require(layout.ranks_per_replica >= 1 && layout.world_size % layout.ranks_per_replica == 0,
          "{}: ranks_per_replica is {}; give a divisor of world_size, {}", who, layout.ranks_per_replica,
          layout.world_size);
  require(layout.replica_stride == 0 ||
              (layout.replica_stride > 0 && layout.ranks_per_replica % layout.replica_stride == 0),
          "{}: replica_stride is {}; give 0 or a divisor of ranks_per_replica, {}", who,
          layout.replica_stride, layout.ranks_per_replica);
}

/// For a dividend of 0 or more and a positive divisor. Cannot overflow.
constexpr std::int64_t divide_up(std::int64_t dividend, std::int64_t divisor) {
  return dividend / divisor + (dividend % divisor != 0 ? 1 : 0);
}

/// The half-open range [begin, end).
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  constexpr std::int64_t size() const { return end - begin; }
  constexpr bool contains(std::int64_t value) const { return begin <= value && value < end; }
  bool operator==(const Range&) const = default;
};

/// The items that one of `parts` takes out of `count`: those from part * count / parts on.
constexpr Range share_of(std::int64_t count, std::int64_t part, std::int64_t parts) {
  const auto start = [&](std::int64_t index) {
    return count / parts * index + count % parts * index / parts;
  };
  return {start(part), start(part + 1)};
}

}  // namespace detail
}  // namespace lockstep
