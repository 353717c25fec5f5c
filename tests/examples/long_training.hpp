#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "support/jobs.hpp"

namespace support {

inline Arguments words(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

/// A run that is too long to finish, and its checkpoints.
class Training {
 public:
  Training() {
    std::string text;
    for (int line = 0; line < 500; ++line) text += fmt::format("{} times 7 is {}.\n", line, line * 7);
    write_file(folder_ / "text.txt", text);
  }

  const std::filesystem::path& folder() const { return folder_.path(); }

  Arguments command(const std::string& flags = "") const {
    return Arguments{example("gpt"), "--data", folder_ / "text.txt", "--checkpoint-dir", folder_ / "out"} +
           words(
               "--device cpu --full-determinism --steps 200000 --batch 6 --micro-batch 2 --context 8 --width "
               "8 "
               "--layers 1 --heads 1 --lr 0.1 " +
               flags);
  }

  /// The step of the newest checkpoint, or 0.
  std::int64_t saved() const { return newest().first; }

  /// False if the job ends before it has saved a later step than `step`.
  bool saves_after(std::int64_t step, Process& job) const {
    return job.wait_until([&] { return saved() > step; });
  }

  /// The flags that write a log and fingerprints.
  std::string logging() const {
    return fmt::format("--log {0}/log --fingerprints {0}/fingerprints ", folder().string());
  }

  /// The lines of that log.
  std::int64_t logged() const {
    return std::filesystem::exists(folder_ / "log") ? std::ranges::count(read_file(folder_ / "log"), '\n')
                                                    : 0;
  }

  /// False if the job ends before it has logged this many more steps.
  bool logs(std::int64_t more, Process& job) const {
    return job.wait_until([&, step = logged() + more] { return logged() >= step; });
  }

  /// Whether the newest checkpoint holds the same weights and optimizer state as one process, undisturbed,
  /// and any logs the same lines.
  bool matches_unbroken_run() const {
    const Training unbroken;
    run_ok(
        unbroken.command(fmt::format("--stop-after {} {}", saved(), logged() > 0 ? unbroken.logging() : "")),
        {.time_limit = std::chrono::minutes(30)});
    for (const auto* name : {"log", "fingerprints"}) {
      if (logged() > 0 && read_file(folder_ / name) != read_file(unbroken.folder_ / name)) return false;
    }
    return !tensor_files().empty() && tensor_files() == unbroken.tensor_files();
  }

 private:
  std::pair<std::int64_t, std::filesystem::path> newest() const {
    std::pair<std::int64_t, std::filesystem::path> found;
    std::error_code none_yet;
    for (const auto& entry : std::filesystem::directory_iterator(folder_ / "out", none_yet)) {
      const auto name = entry.path().filename().string();
      if (!name.starts_with("step-") || name.find_first_not_of("0123456789", 5) != std::string::npos)
        continue;
      found = std::max(found, {std::stoll(name.substr(5)), entry.path()});
    }
    return found;
  }

  std::map<std::string, std::string> tensor_files() const {
    std::map<std::string, std::string> files;
    for (const auto& entry : std::filesystem::directory_iterator(newest().second)) {
      if (entry.path().extension() == ".safetensors") files[entry.path().filename()] = read_file(entry);
    }
    return files;
  }

  TempDir folder_;
};

inline Arguments torchrun(const std::string& port, const std::string& flags) {
  return Arguments{peer("torchrun")} +
         words(fmt::format(
             "--no-python --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{} "
             "--rdzv-id test {}",
             port, flags));
}

}  // namespace support
