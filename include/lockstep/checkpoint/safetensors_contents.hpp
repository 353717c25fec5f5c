#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace lockstep {

using NamedTensors = std::map<std::string, at::Tensor>;

/// The contents of a safetensors file.
struct Safetensors {
  NamedTensors tensors{};
  std::map<std::string, std::string> metadata{};
};

}  // namespace lockstep
