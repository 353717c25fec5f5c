#pragma once

#include <string_view>

namespace lockstep {

/// The type that matrix products and convolutions compute in. Parameters stay as they are.
enum class Precision { fp32, bf16, fp16 };

constexpr std::string_view to_string(Precision precision) {
  return precision == Precision::fp32 ? "fp32" : precision == Precision::bf16 ? "bf16" : "fp16";
}

}  // namespace lockstep
