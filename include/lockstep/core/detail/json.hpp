#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/detail/utf8.hpp>
#include <lockstep/core/error.hpp>

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::detail {

using Json = nlohmann::json;

inline constexpr std::int64_t max_json_bytes = std::int64_t{64} << 20;
inline constexpr int max_json_depth = 64;

/// A discarded value if `text` is not JSON. All parsing goes through this function, since each type of input
/// compiles a parser of its own.
inline Json parse_json(std::string_view text, const Json::parser_callback_t& callback = nullptr) {
  return Json::parse(text.data(), text.data() + text.size(), callback, /*allow_exceptions=*/false);
}

inline void require_json_size(std::uint64_t bytes, std::string_view who) {
  require<FileError>(bytes <= max_json_bytes,
                     "{}: its JSON has {} bytes, and the limit is {}; large arrays belong in tensors", who,
                     bytes, max_json_bytes);
}

/// Copying and printing a value recurse, so its depth is bounded before the value is built.
inline void require_json_depth(std::string_view text, std::string_view who) {
  // The parser would take a zero byte for the end of the text.
  const auto zero = text.find('\0');
  require<FileError>(zero == text.npos, "{}: its JSON has a zero byte at offset {}", who, zero);
  // This pass keeps nothing: with a callback, the parser builds objects in quadratic time.
  const auto check_depth = [&](int depth, Json::parse_event_t event, const Json&) {
    const bool opens =
        event == Json::parse_event_t::object_start || event == Json::parse_event_t::array_start;
    require<FileError>(!opens || depth < max_json_depth, "{}: its JSON nests deeper than the limit of {}",
                       who, max_json_depth);
    return false;
  };
  parse_json(text, check_depth);
}

inline void require_json_limits(std::string_view text, std::string_view who) {
  require_json_size(text.size(), who);
  require_json_depth(text, who);
}

inline Json parse_json_object(std::string_view text, std::string_view who) {
  require_json_limits(text, who);
  auto json = parse_json(text);
  require<FileError>(json.is_object(), "{}: it does not hold a valid JSON object", who);
  return json;
}

/// Null if `object` is no object or lacks the key.
inline const Json& json_member(const Json& object, std::string_view key) {
  static const Json none;
  const auto found = object.find(std::string(key));
  return found == object.end() ? none : *found;
}

/// The start of a value, for a message.
inline std::string json_excerpt(const Json& json) {
  const auto text = json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() <= 60 ? text : text.substr(0, 57) + "...";
}

inline std::optional<std::int64_t> json_integer(const Json& json) {
  if (!json.is_number_integer()) return std::nullopt;
  if (json.is_number_unsigned() && json.get<std::uint64_t>() >> 63 != 0) return std::nullopt;
  return json.get<std::int64_t>();
}

inline std::int64_t json_count(const Json& json, std::string_view who, std::string_view what) {
  const auto count = json_integer(json).value_or(-1);
  if (count < 0) fail<FileError>("{}: {} is {}, not a count", who, what, json_excerpt(json));
  return count;
}

/// JSON has no infinities and no NaN, so those become strings.
inline Json number_to_json(double number) {
  if (std::isfinite(number)) return number;
  return std::string(std::signbit(number) ? "-" : "") + (std::isnan(number) ? "nan" : "inf");
}

inline std::optional<double> json_number(const Json& json) {
  if (json.is_number()) return json.get<double>();
  using Limits = std::numeric_limits<double>;
  for (const double special :
       {Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN(), -Limits::quiet_NaN()}) {
    if (json == number_to_json(special)) return special;
  }
  return std::nullopt;
}

inline void require_utf8_name(const std::string& name, std::string_view who) {
  if (!is_utf8(name)) fail("{}: the name {} is not valid UTF-8; rename it", who, json_excerpt(name));
}

/// A JSON string must be UTF-8, so other bytes become {"hex": "..."}.
inline Json text_to_json(const std::string& text) {
  if (is_utf8(text)) return text;
  Json json;
  json["hex"] = to_hex(text);
  return json;
}

inline std::optional<std::string> json_text(const Json& json) {
  if (json.is_string()) return json.get<std::string>();
  const auto* hex = json_member(json, "hex").get_ptr<const std::string*>();
  return hex != nullptr ? from_hex(*hex) : std::nullopt;
}

}  // namespace lockstep::detail
