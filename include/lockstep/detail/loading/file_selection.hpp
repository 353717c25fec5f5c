#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/data/paths.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/loading/file_walk.hpp>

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
#include <vector>

namespace lockstep::detail {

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

  /// As they were given.
  std::string places() const { return first_few(places_); }

  /// Empty if every file was named outright.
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
