#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/paths.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <glob.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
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

/// The files that a reader takes, and those beside them that it leaves.
class FileSelection {
 public:
  FileSelection(const Paths& paths, const std::vector<std::string>& extensions) : extensions_(extensions) {
    for (const auto& path : paths) {
      const auto had = taken_.size();
      std::error_code error;
      if (is_pattern(path) && !std::filesystem::exists(path, error)) {
        add_matches(path);
      } else {
        add(path);
      }
      require<FileError>(taken_.size() > had,
                         "list_files: {} holds no files{}{}; give a data file or its directory",
                         path.string(), extensions.empty() ? "" : " that end in ",
                         fmt::format("{}", fmt::join(extensions, " or ")));
      places_.push_back(path.string());
    }
    require(!taken_.empty(), "list_files: the list is empty; give a data file or its directory");
    std::ranges::sort(left_out_);
  }

  const std::vector<std::filesystem::path>& taken() const { return taken_; }

  /// Leaves out some of the files that were found, but none that was named outright.
  void leave_out_found(bool (*is_unwanted)(const std::filesystem::path&)) {
    std::erase_if(taken_, [&](const std::filesystem::path& path) {
      if (!is_unwanted(path) || std::ranges::count(places_, path.string()) > 0) return false;
      left_out_.push_back(path);
      return true;
    });
  }

  /// The paths as they were given.
  std::string places() const { return first_few(places_); }

  /// A line on the files taken and left out. Empty if every file was named outright.
  std::string summary() const {
    if (!searched_) return {};
    auto text = fmt::format("reading {} file{} of {}: {}", taken_.size(), taken_.size() == 1 ? "" : "s",
                            places(), series_of(taken_));
    if (!left_out_.empty()) text += fmt::format("; leaving out {}", series_of(left_out_));
    return text;
  }

 private:
  static bool is_pattern(const std::filesystem::path& path) {
    return path.native().find_first_of("*?[") != std::string::npos;
  }

  /// Names that differ only in their digits are shown together, so that a stray one stands out.
  static std::string series_of(const std::vector<std::filesystem::path>& files) {
    std::map<std::string, std::vector<std::string>> by_form;
    for (const auto& file : files) {
      auto form = file.filename().string();
      std::erase_if(form, [](char letter) { return letter >= '0' && letter <= '9'; });
      by_form[form].push_back(file.filename().string());
    }
    std::vector<std::string> series;
    series.reserve(by_form.size());
    for (const auto& [form, names] : by_form) {
      series.push_back(names.size() <= 3
                           ? first_few(names)
                           : fmt::format("{} to {} ({})", names.front(), names.back(), names.size()));
    }
    return first_few(series);
  }

  void add(const std::filesystem::path& path) {
    std::error_code error;
    const auto status = std::filesystem::status(path, error);
    if (error) fail_on_file("read", path, error.value());
    if (!std::filesystem::is_directory(status)) return taken_.push_back(path);
    const FileWalk walk(path, extensions_);
    const auto files = walk.sorted_files();
    taken_.insert(taken_.end(), files.begin(), files.end());
    left_out_.insert(left_out_.end(), walk.left_out().begin(), walk.left_out().end());
    searched_ = true;
  }

  /// A pattern that spells out an extension overrides the reader's.
  void add_matches(const std::filesystem::path& pattern) {
    glob_t found{};
    const int status = ::glob(pattern.c_str(), GLOB_NOSORT | GLOB_ERR, nullptr, &found);
    const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, ::globfree);
    require<FileError>(status == 0, "list_files: nothing that can be read matches {}; check the pattern",
                       pattern.string());
    std::vector<std::string> matches(found.gl_pathv, found.gl_pathv + found.gl_pathc);
    std::ranges::sort(matches);
    const bool any_kind =
        extensions_.empty() || (pattern.has_extension() && !is_pattern(pattern.extension()));
    for (const auto& match : matches) {
      std::error_code error;
      if (any_kind || has_extension(match, extensions_) || std::filesystem::is_directory(match, error)) {
        add(match);
      } else {
        left_out_.emplace_back(match);
      }
    }
    searched_ = true;
  }

  std::vector<std::string> extensions_;
  std::vector<std::string> places_;
  std::vector<std::filesystem::path> taken_;
  std::vector<std::filesystem::path> left_out_;
  bool searched_ = false;
};

}  // namespace lockstep::detail
