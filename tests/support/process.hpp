#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/files.hpp"

namespace support {

using Arguments = std::vector<std::string>;

inline Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct ProcessOptions {
  std::map<std::string, std::string> environment{};  ///< Added to this process's own.
  std::chrono::seconds time_limit{180};
};

struct Outcome {
  int status = 0;      ///< The exit status, or 128 plus the signal that ended the process.
  std::string output;  ///< Standard output and error together.
};

/// A child in a process group of its own. Whatever is left of that group dies with this object.
class Process {
 public:
  explicit Process(const Arguments& command, const ProcessOptions& options = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  bool running();
  std::string output() const;

  /// These throw, with the output so far, once the time limit has passed.
  Outcome wait();
  /// False if the process ended first.
  bool wait_until(const std::function<bool()>& condition);

 private:
  TempDir directory_;
  pid_t id_ = 0;
  std::chrono::steady_clock::time_point deadline_;
  std::optional<int> status_;
};

Outcome run(const Arguments& command, const ProcessOptions& options = {});
/// The output of a command that must succeed.
std::string run_ok(const Arguments& command, const ProcessOptions& options = {});

/// A built example, by name.
std::string example(const std::string& name);
/// A program of the peers that tests compare with: python or torchrun. It is looked for in the
/// folder that LOCKSTEP_PEERS names, in the environment or the build, then on the PATH.
std::string peer(const std::string& name);
/// A file of the source tree, by its path from the top.
std::filesystem::path source_path(const std::filesystem::path& relative);

}  // namespace support
