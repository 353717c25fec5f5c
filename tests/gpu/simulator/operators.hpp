#pragma once

namespace simulator {

/// Gives each of ATen's operators that has a CPU kernel one for CUDA, which calls it.
void register_operators();

}  // namespace simulator
