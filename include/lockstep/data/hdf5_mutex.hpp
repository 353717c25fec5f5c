#pragma once

#include <mutex>

namespace lockstep {

/// The HDF5 library is one for the process and is not thread-safe, so every call of ours is made under this
/// lock. Hold it for your own calls while loader workers run.
inline std::mutex& hdf5_mutex() {
  static std::mutex mutex;
  return mutex;
}

}  // namespace lockstep
