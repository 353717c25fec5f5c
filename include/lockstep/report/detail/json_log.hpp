#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/detail/utf8.hpp>
#include <lockstep/report/detail/record_file.hpp>
#include <lockstep/report/record.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <istream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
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

/// The shortest text that reads back as the same double. JSON has only null for the non-finite ones.
inline std::string log_number(double value) {
  if (!std::isfinite(value)) return "null";
  auto text = fmt::format("{}", value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

inline std::string json_line(const StepRecord& record) {
  auto line = fmt::format(R"({{"step":{},"samples":{},"global_batch":{},"epoch":{},"lr":{},"loss":{})",
                          record.step, record.samples, record.global_batch, record.epoch,
                          log_number(record.lr), log_number(record.loss));
  if (record.tokens > 0) line += fmt::format(R"(,"tokens":{})", record.tokens);
  for (const auto& [name, value] : record.metrics) {
    line += fmt::format(",{}:{}", json_string(name), log_number(value));
  }
  return line + "}\n";
}

/// Whether text begins as json_line's does, for as far as it goes.
inline bool begins_like_json_line(std::string_view text) {
  // '#' stands for an integer.
  for (const char expected : std::string_view(R"({"step":#,"samples":#,"global_batch":#,"epoch":#,"lr":)")) {
    if (text.empty()) break;
    const auto length = expected == '#' ? std::min(text.find_first_not_of("-0123456789"), text.size())
                                        : static_cast<std::size_t>(text.front() == expected);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

/// The step of a whole line of ours, given without its line break.
inline std::optional<std::int64_t> step_of_json_line(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(" \t\r") + 1);
  if (!line.ends_with('}') || !begins_like_json_line(line)) return std::nullopt;
  const auto first = line.find(':') + 1;
  return parse_integer<std::int64_t>(line.substr(first, line.find(',') - first));
}

/// Allows for what an editor adds: a byte order mark, carriage returns and blank lines.
inline std::optional<std::int64_t> scan_json_log(std::istream& bytes, std::int64_t steps) {
  std::int64_t offset = 0;
  for (const unsigned char mark : std::string_view("\xef\xbb\xbf")) {
    if (bytes.peek() != mark) break;
    bytes.ignore();
    ++offset;
  }
  if (bytes.peek() != '{') return std::nullopt;  // Before reading a huge file that has no line break.
  std::int64_t kept = 0;
  bool keeping = true;
  for (std::string line; std::getline(bytes, line);) {
    offset += std::ssize(line) + 1;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    // A crash leaves the last line unfinished, and a power cut can leave zeros for what was not synced.
    const auto zeros = line.find('\0');
    if (bytes.eof() || zeros != std::string::npos) {
      if (!begins_like_json_line(std::string_view(line).substr(0, zeros))) return std::nullopt;
      keeping = false;
      continue;
    }
    const auto step = step_of_json_line(line);
    if (!step) return std::nullopt;
    keeping = keeping && *step <= steps;
    if (keeping) kept = offset;
  }
  return kept;
}

/// One JSON object a step. Each line goes to the system at once, so it survives the death of the process.
class JsonLog {
 public:
  JsonLog(const std::filesystem::path& path, std::int64_t steps_done) : records_(path) {
    end_last_line(steps_done);
    if (steps_done == 0 && holds_steps(records_.file(), scan_json_log, format)) set_aside(path);
    drop_later_records(records_.file(), steps_done, scan_json_log, format);
  }

  /// `more` is the text of further members.
  void write(const StepRecord& record, const std::string& more = {}) {
    auto line = json_line(record);
    if (!more.empty()) line.insert(line.size() - 2, ',' + more);
    records_.append(line);
  }
  void sync() { records_.sync(); }

 private:
  static constexpr std::string_view format = "a log";

  /// A step up to the checkpoint was written whole, so only an editor can have taken its line break.
  void end_last_line(std::int64_t steps_done) {
    auto& file = records_.file();
    const auto size = file.size();
    if (size == 0 || file.read_at(size - 1, 1) != "}") return;
    const auto whole = bytes_of_steps(file, max_count, scan_json_log, format);
    auto line = file.read_at(whole, static_cast<std::size_t>(size - whole));
    line.erase(0, line.find('{'));
    if (step_of_json_line(line).value_or(max_count) <= steps_done) file.write_all("\n");
  }

  void set_aside(const std::filesystem::path& path) {
    std::error_code error;
    const auto real = std::filesystem::canonical(path, error);
    const auto aside = unused_name(real.string() + '.');
    if (!error) std::filesystem::rename(real, aside, error);
    if (error) fail_on_file("rename", path, error.value());
    warn(
        "Reporter: this run is a new one, so the earlier log is moved to {}; to go on with that run, "
        "give its checkpoint directory",
        aside.string());
    records_ = RecordFile(path);
  }

  RecordFile records_;
};

}  // namespace lockstep::detail
