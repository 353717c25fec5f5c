#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

/// What one step did.
struct StepRecord {
  std::int64_t step = 0;     ///< Steps done, from 1.
  std::int64_t samples = 0;  ///< Consumed so far, across all ranks.
  std::int64_t tokens = 0;   ///< Likewise, or 0 if unknown.
  std::int64_t global_batch = 0;
  std::int64_t epoch = 0;
  double lr = 0;
  double loss = 0;
  std::vector<std::pair<std::string, double>> metrics{};  ///< Names are any text.
};

/// In seconds.
struct TimeSpent {
  double data = 0;
  double compute = 0;
  double communication = 0;
  double checkpoint = 0;
};

namespace detail {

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
  return is_plain_text(name) ? name : nlohmann::json::parse(json_string(name)).get<std::string>();
}

/// Copies a record, with its metrics under their reported names. Of two with one name, the later counts.
inline StepRecord as_reported(const StepRecord& given) {
  auto record = given;
  record.metrics.clear();
  for (const auto& [given_name, value] : given.metrics) {
    auto name = reported_name(given_name);
    const auto earlier = std::ranges::find(record.metrics, name, &std::pair<std::string, double>::first);
    if (earlier != record.metrics.end()) {
      earlier->second = value;
    } else {
      record.metrics.emplace_back(std::move(name), value);
    }
  }
  return record;
}

}  // namespace detail
}  // namespace lockstep
