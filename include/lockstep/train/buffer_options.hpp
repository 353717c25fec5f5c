#pragma once

#include <string>
#include <vector>

namespace lockstep {

/// How a model's buffers are treated. By default each micro-batch starts from the step's buffers, and an
/// update keeps what micro-batch 0 made of them. A name is a buffer's whole name, or its end after a dot.
struct BufferOptions {
  /// Forward never changes these, so they are neither copied nor sent.
  std::vector<std::string> constant{};
  /// Forward adds to these, and an update keeps the additions of all micro-batches.
  std::vector<std::string> summed{};
};

}  // namespace lockstep
