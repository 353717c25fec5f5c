#pragma once

#include <lockstep/core/error.hpp>

#include <catch2/catch_test_macros.hpp>
#include <nlohmann/json.hpp>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "support/files.hpp"
#include "support/process.hpp"

namespace parity {

using Json = nlohmann::json;
using Counts = std::vector<std::int64_t>;

inline std::filesystem::path vectors_folder() {
  const char* other = std::getenv("LOCKSTEP_VECTORS");
  return other != nullptr && *other != '\0' ? other : support::source_path("tests/parity/vectors");
}

/// Calls `check(inputs, expected)` for each case of a file. `expected` is null where the peer raised.
void for_each_case(const std::string& name, auto&& check) {
  const auto cases = Json::parse(support::read_file(vectors_folder() / (name + ".json"))).at("cases");
  REQUIRE(!cases.empty());
  for (const Json& inputs : cases) {
    INFO(name << ": " << inputs.dump().substr(0, 400));
    try {
      check(inputs, inputs.at("expected"));
    } catch (const lockstep::Error& error) {
      FAIL_CHECK("refused: " << error.what());
    }
  }
}

inline std::int64_t count(const Json& inputs, const char* key) { return inputs.at(key).get<std::int64_t>(); }
inline double number(const Json& inputs, const char* key) { return inputs.at(key).get<double>(); }
inline bool flag(const Json& inputs, const char* key) { return inputs.at(key).get<bool>(); }

}  // namespace parity
