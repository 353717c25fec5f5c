#pragma once

#include <lockstep/core/units.hpp>

#include <fmt/format.h>

#include <concepts>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Settings as text, for comparing ranks with each other and a resumed run with its checkpoint.
using NamedTexts = std::vector<std::pair<std::string, std::string>>;

template <class T>
std::string text_of(const std::optional<T>& value) {
  if constexpr (std::same_as<T, Amount>) {
    return value ? lockstep::to_string(*value) : "none";
  } else {
    return value ? fmt::to_string(*value) : "none";
  }
}

}  // namespace lockstep::detail
