#pragma once

#include <cstdint>
#include <optional>

namespace lockstep::detail {

/// The key for what this thread draws next while it loads data. `KeyedDraws` takes it at the first draw, so
/// work that draws nothing pays for no generator.
inline thread_local std::optional<std::uint64_t> next_draw_key;

}  // namespace lockstep::detail
