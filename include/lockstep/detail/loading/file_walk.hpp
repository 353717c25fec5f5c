#pragma once

#include <lockstep/detail/base/file.hpp>

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Finds the data files at any depth under a directory.
class FileWalk {
 public:
  FileWalk(const std::filesystem::path& root, const std::vector<std::string>& extensions)
      : extensions_(extensions) {
    visit(root, resolve(root), 0);
  }

  std::vector<std::filesystem::path> sorted_files() const {
    std::vector<std::string> names;
    names.reserve(files_.size());
    for (const auto& [real_path, candidate] : files_) names.push_back(candidate.second);
    std::sort(names.begin(), names.end());
    return {names.begin(), names.end()};
  }

  /// Files of other kinds, and checkpoints.
  const std::vector<std::filesystem::path>& left_out() const { return left_out_; }

 private:
  /// One way to reach a file: the number of links followed, and its name. The least is listed.
  using Candidate = std::pair<int, std::string>;
  using Candidates = std::map<std::string, Candidate>;

  static std::filesystem::path resolve(const std::filesystem::path& path) {
    std::error_code error;
    auto real = std::filesystem::canonical(path, error);
    if (error) fail_on_file("follow the link", path, error.value());
    return real;
  }

  static bool is_checkpoint(const std::filesystem::path& folder) {
    std::error_code error;
    return folder.filename().native().starts_with("step-") &&
           std::filesystem::exists(folder / "manifest.json", error);
  }

  static bool improves(Candidates& candidates, const std::filesystem::path& real,
                       const Candidate& candidate) {
    const auto [known, is_new] = candidates.try_emplace(real.string(), candidate);
    if (!is_new && candidate >= known->second) return false;
    known->second = candidate;
    return true;
  }

  void visit(const std::filesystem::path& directory, const std::filesystem::path& real_directory, int links) {
    if (!improves(directories_, real_directory, {links, directory.string()})) return;
    std::error_code error;
    const std::vector<std::filesystem::directory_entry> entries(
        std::filesystem::directory_iterator(directory, error), std::filesystem::directory_iterator{});
    if (error) fail_on_file("list", directory, error.value());

    for (const auto& entry : entries) {
      const auto name = entry.path().filename();
      if (name.native().starts_with('.') || name == "lost+found") continue;
      const bool is_directory = entry.is_directory(error);
      if (is_directory ? is_checkpoint(entry.path())
                       : !extensions_.empty() && !has_extension(name, extensions_)) {
        left_out_.push_back(entry.path());
        continue;
      }
      const bool is_link = entry.is_symlink(error);
      const auto real = is_link ? resolve(entry.path()) : real_directory / name;
      const int links_followed = links + (is_link ? 1 : 0);
      if (is_directory) {
        visit(entry.path(), real, links_followed);
      } else {
        improves(files_, real, {links_followed, entry.path().string()});
      }
    }
  }

  const std::vector<std::string>& extensions_;
  Candidates directories_;
  Candidates files_;
  std::vector<std::filesystem::path> left_out_;
};

}  // namespace lockstep::detail
