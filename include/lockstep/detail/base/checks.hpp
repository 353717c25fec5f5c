#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/detail/base/require.hpp>

#include <string_view>

namespace lockstep::detail {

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

inline void require_state_version(std::string_view who, int found, int newest) {
  require(found >= 1 && found <= newest,
          "{}: the state has version {}, but this release reads 1 to {}; use the release that saved it", who,
          found, newest);
}

}  // namespace lockstep::detail
