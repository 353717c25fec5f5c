#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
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
#include <fstream>
#include <istream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <unordered_map>
#include <utility>

namespace lockstep::detail {

/// Keeps its members in the order in which they are added.
using LogJson = nlohmann::ordered_json;

/// Bytes that are not UTF-8 become U+FFFD, and numbers that are not finite become null.
inline std::string json_text_of(const LogJson& json) {
  return json.dump(-1, ' ', false, LogJson::error_handler_t::replace);
}

/// The name under which every output shows a metric: valid UTF-8, and not one of the record's own.
inline std::string reported_name(const std::string& name) {
  constexpr std::array<std::string_view, 8> taken = {"",      "step", "samples", "tokens", "global_batch",
                                                     "epoch", "lr",   "loss"};
  if (std::ranges::find(taken, name) != taken.end()) return "metrics/" + name;
  if (is_utf8(name)) return name;
  return parse_json(json_text_of(name)).get<std::string>();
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

/// `more` holds further members. No name may come twice.
inline std::string json_line(const StepRecord& record, LogJson::object_t more = {}) {
  // Appending skips the map's linear search for each name.
  LogJson::object_t members;
  members.reserve(7 + record.metrics.size() + more.size());
  members.emplace_back("step", record.step);
  members.emplace_back("samples", record.samples);
  members.emplace_back("global_batch", record.global_batch);
  members.emplace_back("epoch", record.epoch);
  members.emplace_back("lr", record.lr);
  members.emplace_back("loss", record.loss);
  if (record.tokens > 0) members.emplace_back("tokens", record.tokens);
  for (const auto& [name, value] : record.metrics) members.emplace_back(name, value);
  for (auto& [name, value] : more) members.emplace_back(name, std::move(value));
  return json_text_of(std::move(members)) + '\n';
}

struct LogLine {
  bool is_ours = false;                ///< True if json_line could have written it, for as far as it goes.
  std::optional<std::int64_t> step{};  ///< Set if the line is also complete.
};

inline LogLine parse_log_line(std::string_view text) {
  constexpr std::string_view opening = R"({"step":)";
  constexpr std::array first_names{"step", "samples", "global_batch", "epoch", "lr"};
  if (!text.starts_with(opening)) return {.is_ours = opening.starts_with(text)};
  bool is_ours = true;
  std::size_t names = 0;
  const auto json = parse_json(text, [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth == 1 && event == Json::parse_event_t::key && names < first_names.size())
      is_ours &= parsed == first_names[names++];
    return depth == 0 || (depth == 1 && names == 1);  // Only the step is kept.
  });
  if (json.is_discarded()) return {.is_ours = is_ours};
  const auto step =
      is_ours && names == first_names.size() ? json_integer(json_member(json, "step")) : std::nullopt;
  return {step.has_value(), step};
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
  for (std::string line; read_record_line(bytes, line, "Reporter");) {
    offset += std::ssize(line) + 1;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    // A crash leaves the last line unfinished, and a power cut can leave zeros for what was not synced.
    const auto zeros = line.find('\0');
    if (bytes.eof() || zeros != std::string::npos) {
      if (!parse_log_line(std::string_view(line).substr(0, zeros)).is_ours) return std::nullopt;
      keeping = false;
      continue;
    }
    const auto step = parse_log_line(line).step;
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

  void write(const StepRecord& record, LogJson::object_t more = {}) {
    write_line(json_line(record, std::move(more)));
  }
  void write_line(std::string_view line) { records_.append(line); }
  void sync() { records_.sync(); }

  /// 0 if the log is empty, or a pipe.
  std::int64_t last_step() {
    if (records_.file().size() == 0) return 0;
    std::ifstream lines(records_.file().path());
    std::string last;
    for (std::string line; read_record_line(lines, line, "Reporter");) {
      if (const auto begin = line.find('{'); begin != line.npos) last = line.substr(begin);
    }
    return parse_log_line(last).step.value_or(0);
  }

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
    if (parse_log_line(line).step.value_or(max_count) <= steps_done) file.write_all("\n");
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
