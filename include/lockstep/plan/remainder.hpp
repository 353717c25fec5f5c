#pragma once

namespace lockstep {

/// What happens to the samples at an epoch's end that do not go round all replicas.
enum class Remainder {
  pad,     ///< The epoch's first samples are repeated to fill the gap.
  drop,    ///< They are left out.
  uneven,  ///< Some replicas get fewer. For evaluation.
};

}  // namespace lockstep
