#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace lockstep::detail {

inline std::string name_samples(std::span<const std::int64_t> indices) {
  constexpr std::size_t most = 16;
  if (indices.size() == 1) return fmt::format("sample {}", indices.front());
  return fmt::format("samples {}{}", fmt::join(indices.first(std::min(indices.size(), most)), ", "),
                     indices.size() > most ? ", ..." : "");
}

}  // namespace lockstep::detail
