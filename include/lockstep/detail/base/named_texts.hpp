#pragma once

#include <lockstep/core/units.hpp>

#include <fmt/format.h>

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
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

inline std::optional<std::string> find_text(const NamedTexts& texts, std::string_view name) {
  for (const auto& [key, value] : texts) {
    if (key == name) return value;
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
