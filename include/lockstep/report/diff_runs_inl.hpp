#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/report/detail/record_file.hpp>
#include <lockstep/report/diff_runs.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

class FingerprintReader {
 public:
  explicit FingerprintReader(const std::filesystem::path& path)
      : path_(File(path).path().string()), lines_(path) {
    advance();
  }

  bool has_ended() const { return record_.is_null(); }
  const Json& record() const { return record_; }
  std::int64_t step() const { return json_count(json_member(record_, "step"), path_, "a step"); }
  const std::string& path() const { return path_; }

  void advance() {
    record_ = {};
    for (std::string line; has_ended() && read_record_line(lines_, line, path_);) {
      ++line_number_;
      const bool is_torn = lines_.eof() && line_number_ > 1 && parse_json(line).is_discarded();
      if (line.find_first_not_of(" \t\r") == std::string::npos || is_torn) continue;
      const auto who = fmt::format("diff_runs: {}, line {}", path_, line_number_);
      record_ = parse_json_object(line, who);
      require<FileError>(
          json_member(record_, "fingerprint") == 1,
          "{}: it is no fingerprint of format 1; give the file that a run's fingerprints option names", who);
    }
    require<FileError>(!has_ended() || lines_.eof(), "diff_runs: {} could not be read after line {}", path_,
                       line_number_);
  }

 private:
  std::string path_;
  std::ifstream lines_;
  std::int64_t line_number_ = 0;
  Json record_;
};

using StageAndText = std::optional<std::pair<StepStage, std::string>>;

/// The first items of two lists that differ. One that a list lacks is null.
inline std::optional<std::pair<Json, Json>> first_unequal(const Json& first, const Json& second) {
  const auto [one, other] = std::mismatch(first.begin(), first.end(), second.begin(), second.end());
  if (one == first.end() && other == second.end()) return std::nullopt;
  return std::pair(one == first.end() ? Json() : *one, other == second.end() ? Json() : *other);
}

/// Compares two lists of names with digests. Gives the first name that differs, and how many do.
inline std::optional<std::string> unequal_tensors(const Json& first, const Json& second) {
  const auto unequal = first_unequal(first, second);
  if (!unequal) return std::nullopt;
  const std::set<Json> others(second.begin(), second.end());
  const auto more =
      std::count_if(first.begin(), first.end(), [&](const Json& each) { return !others.contains(each); }) - 1;
  const auto name = (unequal->first.is_null() ? unequal->second : unequal->first).at(0).get<std::string>();
  return more > 0 ? fmt::format("{}, and {} more of {}", name, more, first.size()) : name;
}

inline std::string name_micro_batch(const Json& record, const Json& number) {
  const auto& data = record.at("data");
  const auto found = std::find_if(data.begin(), data.end(),
                                  [&](const Json& each) { return each.at("micro_batch") == number; });
  return fmt::format(
      "micro-batch {} ({})", number.dump(),
      found == data.end() ? "absent" : name_samples(found->at("indices").get<std::vector<std::int64_t>>()));
}

inline StageAndText compare_options(const Json& first, const Json& second) {
  auto names = first.at("options");
  names.update(second.at("options"));
  std::vector<std::string> parts;
  for (const auto& [name, unused] : names.get_ref<const Json::object_t&>()) {
    const auto one = first.at("options").value(name, "absent");
    const auto other = second.at("options").value(name, "absent");
    if (one != other) parts.push_back(fmt::format("{} is {} and {}", name, one, other));
  }
  return parts.empty() ? StageAndText()
                       : std::pair(StepStage::options, "the options differ: " + first_few(parts, "; "));
}

inline StageAndText compare_update(const Json& record, const Json& first, const Json& second) {
  if (first.is_null() || second.is_null() || first.at("model") != second.at("model"))
    return std::pair(StepStage::update, "the runs make different updates");
  const auto model = first.at("model").get<std::string>();
  if (const auto unequal = first_unequal(first.at("losses"), second.at("losses"))) {
    const auto& [one, other] = *unequal;
    const auto number =
        one.is_null() || (!other.is_null() && other.at(0) < one.at(0)) ? other.at(0) : one.at(0);
    const auto loss_in = [&](const Json& entry) -> std::string {
      return entry.is_null() || entry.at(0) != number ? "absent"
             : entry.at(1).is_null()                  ? "not finite"
                                                      : entry.at(1).dump();
    };
    return std::pair(StepStage::forward,
                     fmt::format("the forward pass of {} differs: the loss of {} is {} and {}", model,
                                 name_micro_batch(record, number), loss_in(one), loss_in(other)));
  }
  if (const auto names = unequal_tensors(first.at("gradients"), second.at("gradients")))
    return std::pair(StepStage::gradient, fmt::format("a gradient of {} differs: {}", model, *names));
  return std::pair(StepStage::update, fmt::format("the update of {} differs: its rate is {} and {}", model,
                                                  first.at("lr").dump(), second.at("lr").dump()));
}

inline StageAndText compare_results(const Json& first, const Json& second) {
  if (first.contains("initial") && second.contains("initial")) {
    if (const auto names = unequal_tensors(first.at("initial"), second.at("initial")))
      return std::pair(StepStage::initial_weights, "the initial weights differ: " + *names);
  }
  if (const auto unequal = first_unequal(first.at("data"), second.at("data"))) {
    const auto number = (unequal->first.is_null() ? unequal->second : unequal->first).at("micro_batch");
    const auto one = name_micro_batch(first, number);
    const auto other = name_micro_batch(second, number);
    return std::pair(StepStage::data, one == other ? "the data differ: the values in " + one
                                                   : fmt::format("the data differ: {} and {}", one, other));
  }
  if (const auto unequal = first_unequal(first.at("updates"), second.at("updates")))
    return compare_update(first, unequal->first, unequal->second);
  if (const auto names = unequal_tensors(first.at("weights"), second.at("weights")))
    return std::pair(StepStage::update, "the update, or code after it, differs: " + *names);
  return std::nullopt;
}

inline RunComparison compare_runs(FingerprintReader& first, FingerprintReader& second) {
  RunComparison comparison;
  while (!first.has_ended() && !second.has_ended()) {
    auto& earlier = first.step() < second.step() ? first : second;
    const bool both_have_it = first.step() == second.step();
    if (!both_have_it && comparison.equal_steps == 0) {
      earlier.advance();
      continue;
    }
    const auto results = both_have_it ? compare_results(first.record(), second.record())
                                      : std::pair(StepStage::data, "only " + earlier.path() + " has it");
    if (results) {
      const auto [stage, text] = *results;
      // Other options may be the cause, or harmless.
      const auto options = compare_options(first.record(), second.record());
      comparison.difference = {
          earlier.step(), options ? options->first : stage,
          fmt::format("step {}: {}{}", earlier.step(), options ? options->second + "; and " : "", text)};
      return comparison;
    }
    ++comparison.equal_steps;
    first.advance();
    second.advance();
  }
  require<FileError>(comparison.equal_steps > 0,
                     "diff_runs: {} and {} have no step in common; give runs that overlap", first.path(),
                     second.path());
  return comparison;
}

}  // namespace detail

LOCKSTEP_INLINE RunComparison diff_runs(const std::filesystem::path& first,
                                        const std::filesystem::path& second) {
  detail::FingerprintReader one(first), other(second);
  try {
    return detail::compare_runs(one, other);
  } catch (const detail::Json::exception& error) {
    detail::fail<FileError>("diff_runs: a line of {} or {} is damaged: {}", first.string(), second.string(),
                            error.what());
  }
}

}  // namespace lockstep
