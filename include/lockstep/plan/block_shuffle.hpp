#pragma once

#include <cstdint>

namespace lockstep {

/// How a dataset of many files is shuffled. Each file is cut into blocks, the blocks are put in a random
/// order, and the samples of `blocks` blocks at a time are mixed. So only that many files are in use.
struct BlockShuffle {
  std::int64_t block_size = 512;  ///< Samples.
  std::int64_t blocks = 32;
};

}  // namespace lockstep
