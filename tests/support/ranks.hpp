#pragma once

#include <lockstep/comm/options.hpp>

#include <c10/core/Device.h>
#include <nlohmann/json.hpp>

#include <string>
#include <vector>

#include "support/process.hpp"

namespace lockstep {
class Group;
}

namespace support {

using Json = nlohmann::json;

/// Code that runs on every rank of a job, in real processes: the test program starts itself again.
/// Define one at namespace scope, under a name that no other has. It returns what the test will check.
class RankProgram {
 public:
  using Body = Json (*)(lockstep::Group& group, const Json& arguments);

  RankProgram(std::string name, Body body);

  /// What each rank returned, by rank. Throws, with the output, if the job fails.
  std::vector<Json> run(int ranks, const Json& arguments = Json::object(),
                        const ProcessOptions& options = {}) const;

  /// The command line, for tests that disturb the job or start it under another launcher.
  /// Each rank that finishes writes its result to `results`/<rank>.json.
  /// The argument "timeout_ms", if present, sets the group's timeout.
  Arguments command(int ranks, const Json& arguments, const std::filesystem::path& results) const;
  static std::vector<Json> read_results(int ranks, const std::filesystem::path& results);

 private:
  std::string name_;
};

/// A whole `main`, for tests that call `launch` themselves or need a process with no group.
class MainProgram {
 public:
  using Body = int (*)(int argc, char** argv, const Json& arguments);

  MainProgram(std::string name, Body body);
  Arguments command(const Json& arguments = Json::object()) const;

 private:
  std::string name_;
};

/// Where tests tagged [device] compute: the CPU, or CUDA when LOCKSTEP_TEST_DEVICE is "cuda" or
/// LOCKSTEP_SIMULATED_GPUS is set.
c10::Device device();
lockstep::DeviceChoice device_choice();

}  // namespace support
