// The reports of steps that a checkpoint holds and the main rank may not have lived to write.
#pragma once

#include <lockstep/core/detail/json.hpp>
#include <lockstep/report/detail/json_log.hpp>
#include <lockstep/report/detail/tensorboard.hpp>
#include <lockstep/report/record.hpp>

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

struct MissedReports {
  std::vector<StepRecord> records{};  ///< In the order of their steps.
  std::string fingerprint{};          ///< The line of the last of them, if the run has fingerprints.

  /// Null if there are none.
  Json to_json() const {
    Json json;
    for (const auto& record : records) {
      auto metrics = Json::array();
      for (const auto& [name, value] : record.metrics)
        metrics.push_back(Json::array({text_to_json(name), number_to_json(value)}));
      json["records"].push_back({{"step", record.step},
                                 {"samples", record.samples},
                                 {"tokens", record.tokens},
                                 {"global_batch", record.global_batch},
                                 {"epoch", record.epoch},
                                 {"lr", number_to_json(record.lr)},
                                 {"loss", number_to_json(record.loss)},
                                 {"metrics", metrics}});
    }
    if (!fingerprint.empty()) json["fingerprint"] = fingerprint;
    return json;
  }

  static MissedReports from_json(const Json& json) {
    MissedReports reports{.fingerprint = json_text(json_member(json, "fingerprint")).value_or("")};
    for (const auto& each : json_member(json, "records")) {
      const auto count = [&](std::string_view name) {
        return json_count(json_member(each, name), "Run", name);
      };
      const auto number = [&](std::string_view name) {
        return json_number(json_member(each, name)).value_or(0);
      };
      auto& record = reports.records.emplace_back(StepRecord{count("step"), count("samples"), count("tokens"),
                                                             count("global_batch"), count("epoch"),
                                                             number("lr"), number("loss")});
      for (const auto& metric : json_member(each, "metrics"))
        record.metrics.emplace_back(json_text(metric.at(0)).value_or(""),
                                    json_number(metric.at(1)).value_or(0));
    }
    return reports;
  }

  /// Adds what each file lacks. An empty path is none.
  void catch_up(const std::filesystem::path& log, const std::filesystem::path& events,
                const std::filesystem::path& fingerprints) const {
    if (records.empty()) return;
    const auto last = records.back().step;
    if (!log.empty()) {
      const auto step = JsonLog(log, last).last_step();
      append_after<JsonLog>(step, log);
    }
    if (!events.empty()) append_after<EventLog>(EventLog::last_step_in(events), events);
    if (fingerprints.empty() || parse_log_line(fingerprint).step != last) return;
    if (JsonLog lines(fingerprints, last); lines.last_step() < last) lines.write_line(fingerprint);
  }

 private:
  template <std::constructible_from<std::filesystem::path, std::int64_t> Log>
  void append_after(std::int64_t step, const std::filesystem::path& path) const {
    if (step >= records.back().step) return;
    Log file(path, step);
    for (const auto& record : records) {
      if (record.step > step) file.write(as_reported(record));
    }
    file.sync();
  }
};

}  // namespace lockstep::detail
