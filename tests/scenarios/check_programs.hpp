// Runs random programs on the library, on one rank and on several, and compares them with Reference.
#pragma once

#include <catch2/catch_get_random_seed.hpp>

#include "scenarios/random_job.hpp"
#include "scenarios/reference.hpp"
#include "support/faults.hpp"

namespace random_program {

/// The known kinds report a skipped update or an exception, which the reference has too. Any other stands for
/// itself, and fails the test, but for that of idle ranks, which depends on the layout.
inline std::set<std::string> kinds_of_warnings(const std::string& told) {
  std::set<std::string> kinds;
  std::istringstream lines(told);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("lockstep: warning") || line.find(" idle; ") != std::string::npos) continue;
    for (const auto* kind :
         {"no backward had any weight", "its loss is", "a backward threw", "is not saved", "ever applied"}) {
      if (line.find(kind) != std::string::npos) line = kind;
    }
    kinds.insert(line);
  }
  return kinds;
}

/// Takes one start of each program that wants this many ranks for it or, if `alone`, of every program.
template <LineModel Line>
Json take_starts(Group& group, const Json& arguments) {
  Json results = Json::object();
  for (const std::uint64_t seed : arguments["seeds"]) {
    const Program program(seed, arguments["most_ranks"], arguments["compiled"]);
    const auto& start = program.starts[arguments["start"]];
    const bool alone = arguments["alone"];
    if (!alone && start.ranks != group.size()) continue;
    auto& result = results[std::to_string(seed)];
    const auto directory = fmt::format("{}/{}-{}", arguments["folder"].get<std::string>(), seed, alone);
    const auto told = told_by([&] {
      const auto error = error_of<OptionError>(
          [&] { result["numbers"] = Job<Line>(group, program, start, directory).train(); });
      result["refused"] = error.find("allow_changes") != std::string::npos;
    });
    result["warnings"] = group.broadcast(Json(kinds_of_warnings(told)).dump());
  }
  return results;
}

/// `starts` runs `take_starts`.
inline void check_programs(const RankProgram& starts, bool compiled, std::uint64_t first_seed, int count,
                           int most_ranks) {
  const TempDir folder;
  std::vector<std::uint64_t> seeds(count);
  std::iota(seeds.begin(), seeds.end(), first_seed);
  std::vector<Reference> references;
  references.reserve(count);
  for (const auto seed : seeds) references.emplace_back(Program(seed, most_ranks, compiled));

  for (int start = 0; start < Program::start_count; ++start) {
    const auto run_on = [&](int ranks, bool alone) {
      return agreed(starts.run(ranks, {{"compiled", compiled},
                                       {"seeds", seeds},
                                       {"most_ranks", most_ranks},
                                       {"start", start},
                                       {"alone", alone},
                                       {"folder", folder.path()}}));
    };
    const auto alone = run_on(1, true);
    Json spread = Json::object();
    for (int ranks = 1; ranks <= most_ranks; ++ranks) spread.update(run_on(ranks, false));

    for (const auto seed : seeds) {
      const auto& result = spread.at(std::to_string(seed));
      const auto expected =
          references[seed - first_seed].run(Program(seed, most_ranks, compiled).starts[start]);
      const auto numbers = result.value("numbers", std::vector<double>());
      CAPTURE(seed, start, numbers, expected.numbers);
      REQUIRE(result == alone.at(std::to_string(seed)));
      REQUIRE(result["refused"] == expected.refused);
      REQUIRE(result["warnings"] == Json(expected.warnings).dump());
      REQUIRE(std::ranges::equal(numbers, expected.numbers,
                                 [](double a, double b) { return std::abs(a - b) < 1e-9; }));
    }
  }
}

/// Catch2 prints its seed, and --rng-seed repeats it.
inline void check_many_programs(const RankProgram& starts, bool compiled, int rounds) {
  for (int round = 0; round < rounds; ++round)
    check_programs(starts, compiled, std::uint64_t{Catch::getSeed()} * 1000 + std::uint64_t{200} * round, 200,
                   5);
}

}  // namespace random_program
