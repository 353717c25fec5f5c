// Any bytes are an IDX file with as many values as its shape says, or are refused.
#include <cstdlib>

#include "../../examples/fashion_mnist/idx.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    const auto idx = parse_idx({reinterpret_cast<const char*>(data), size}, 3, "input");
    if (idx.shape[0] * idx.shape[1] * idx.shape[2] != std::ssize(idx.values)) std::abort();
  } catch (const lockstep::FileError&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
