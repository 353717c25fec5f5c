#pragma once

namespace lockstep {

/// Why the loop over a run's steps ended. The same on every rank.
enum class Ending {
  none,         ///< It has not, or it was left by `break`.
  finished,     ///< The run reached its length or the end of its data, or `finish` was called.
  stopped,      ///< By `request_stop` or `stop.after_steps`.
  interrupted,  ///< By a signal or `stop.time_limit`. `launch` then returns `interrupted_status`.
};

}  // namespace lockstep
