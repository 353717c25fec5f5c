#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/file.hpp>

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <system_error>
#include <vector>

namespace lockstep {
namespace detail {

/// Compares ASCII letters without regard to case or locale.
inline bool has_extension(const std::filesystem::path& path, const std::vector<std::string>& extensions) {
  const auto lower = [](std::string text) {
    for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    return text;
  };
  const auto name = lower(path.filename().string());
  return std::any_of(extensions.begin(), extensions.end(), [&](const std::string& extension) {
    return name.ends_with(lower(extension.starts_with('.') ? extension : '.' + extension));
  });
}

class FileWalk {
 public:
  FileWalk(const std::filesystem::path& root, const std::vector<std::string>& extensions)
      : extensions_(extensions) {
    visit(root, resolve(root), 0);
  }

  std::vector<std::filesystem::path> sorted_files() const {
    std::vector<std::string> names;
    names.reserve(files_.size());
    for (const auto& [real_path, route] : files_) names.push_back(route.second);
    std::sort(names.begin(), names.end());
    return {names.begin(), names.end()};
  }

 private:
  /// The links followed, then the name. Of several routes to one place, the least counts.
  using Route = std::pair<int, std::string>;
  using Routes = std::map<std::string, Route>;

  static std::filesystem::path resolve(const std::filesystem::path& path) {
    std::error_code error;
    auto real = std::filesystem::canonical(path, error);
    if (error) fail_on_file("follow the link", path, error.value());
    return real;
  }

  static bool improves(Routes& routes, const std::filesystem::path& real, const Route& route) {
    const auto [known, is_new] = routes.try_emplace(real.string(), route);
    if (!is_new && route >= known->second) return false;
    known->second = route;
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
      if (!is_directory && !extensions_.empty() && !has_extension(name, extensions_)) continue;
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
  Routes directories_;
  Routes files_;
};

}  // namespace detail

/// The file `path`, or the files at any depth under that directory that have one of the extensions, in any
/// case (all files, if none is given). Hidden files and directories are left out. Links are followed, and a
/// file that several lead to is listed once. The order is that of the paths' bytes, on every system.
inline std::vector<std::filesystem::path> list_files(const std::filesystem::path& path,
                                                     const std::vector<std::string>& extensions = {}) {
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (error) detail::fail_on_file("read", path, error.value());
  if (!std::filesystem::is_directory(status)) return {path};

  auto files = detail::FileWalk(path, extensions).sorted_files();
  if (files.empty()) {
    detail::fail<FileError>("list_files: {} holds no files{}{}; give a data file or its directory",
                            path.string(), extensions.empty() ? "" : " that end in ",
                            fmt::format("{}", fmt::join(extensions, " or ")));
  }
  return files;
}

}  // namespace lockstep
