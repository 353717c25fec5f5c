#pragma once

namespace lockstep {

/// Which way a score or a metric improves.
enum class Better { lower, higher };

}  // namespace lockstep
