#pragma once

#include <lockstep/detail/base/unicode.hpp>
#include <lockstep/report/record.hpp>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace lockstep::detail {

/// Text that is valid UTF-8 and needs no escaping anywhere.
inline bool is_plain_text(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
}

/// With the quotes. Bytes that are not UTF-8 become U+FFFD.
inline std::string json_string(const std::string& text) {
  if (is_plain_text(text)) return '"' + text + '"';
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// The name under which every output shows a metric: valid UTF-8, and not one of the record's own.
inline std::string reported_name(const std::string& name) {
  constexpr std::array<std::string_view, 8> taken = {"",      "step", "samples", "tokens", "global_batch",
                                                     "epoch", "lr",   "loss"};
  if (std::ranges::find(taken, name) != taken.end()) return "metrics/" + name;
  if (is_utf8(name)) return name;
  // By pointers, as checkpoints are parsed: each type of input compiles a parser of its own.
  const auto quoted = json_string(name);
  return nlohmann::json::parse(quoted.data(), quoted.data() + quoted.size()).get<std::string>();
}

/// Copies a record, with its metrics under their reported names. Of two with one name, the later counts.
inline StepRecord as_reported(const StepRecord& given) {
  auto record = given;
  record.metrics.clear();
  std::unordered_map<std::string, std::size_t> places;
  for (const auto& [name, value] : given.metrics) {
    const auto [place, is_new] = places.try_emplace(reported_name(name), record.metrics.size());
    if (is_new) record.metrics.emplace_back(place->first, value);
    record.metrics[place->second].second = value;
  }
  return record;
}

}  // namespace lockstep::detail
