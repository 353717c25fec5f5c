#pragma once

#include <lockstep/core/units.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Nothing unless the whole text is a number that `T` can hold.
template <std::integral T>
std::optional<T> parse_integer(std::string_view text, int base = 10) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

/// Two lowercase digits a byte.
inline std::string to_hex(std::string_view bytes) {
  std::string hex;
  for (const unsigned char byte : bytes) fmt::format_to(std::back_inserter(hex), "{:02x}", byte);
  return hex;
}

inline std::optional<std::string> from_hex(std::string_view hex) {
  if (hex.size() % 2 != 0) return std::nullopt;
  std::string bytes;
  for (; !hex.empty(); hex.remove_prefix(2)) {
    const auto byte = parse_integer<unsigned char>(hex.substr(0, 2), 16);
    if (!byte) return std::nullopt;
    bytes += static_cast<char>(*byte);
  }
  return bytes;
}

/// "rank 2" or "ranks 0, 1, 3", cut short in a large job.
inline std::string describe_ranks(const std::vector<int>& ranks) {
  const auto shown = std::min<std::ptrdiff_t>(std::ssize(ranks), 16);
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s",
                     fmt::join(ranks.begin(), ranks.begin() + shown, ", "),
                     shown < std::ssize(ranks) ? fmt::format(" and {} more", std::ssize(ranks) - shown) : "");
}

/// An indented line for each distinct text, with the ranks that have it. Empty texts are left out.
inline std::string list_by_rank(const std::vector<std::string>& texts) {
  std::vector<std::pair<std::string_view, std::vector<int>>> kinds;
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    if (texts[rank].empty()) continue;
    auto kind =
        std::find_if(kinds.begin(), kinds.end(), [&](const auto& seen) { return seen.first == texts[rank]; });
    if (kind == kinds.end()) kind = kinds.insert(kind, {texts[rank], {}});
    kind->second.push_back(static_cast<int>(rank));
  }
  std::string lines;
  for (const auto& [text, ranks] : kinds) lines += fmt::format("\n  {}: {}", describe_ranks(ranks), text);
  return lines;
}

/// The first few texts, for a message.
inline std::string first_few(const std::vector<std::string>& texts, std::string_view separator = ", ") {
  constexpr std::ptrdiff_t shown = 8;
  const auto more = std::ssize(texts) - shown;
  if (more <= 0) return fmt::format("{}", fmt::join(texts, separator));
  return fmt::format("{} and {} more", fmt::join(texts.begin(), texts.begin() + shown, separator), more);
}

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

inline std::string name_samples(std::span<const std::int64_t> indices) {
  constexpr std::size_t most = 16;
  if (indices.size() == 1) return fmt::format("sample {}", indices.front());
  return fmt::format("samples {}{}", fmt::join(indices.first(std::min(indices.size(), most)), ", "),
                     indices.size() > most ? ", ..." : "");
}

}  // namespace lockstep::detail
