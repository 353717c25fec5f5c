#pragma once

#include <concepts>
#include <filesystem>
#include <initializer_list>
#include <utility>
#include <vector>

namespace lockstep {

/// Where a reader's files are: a file, a directory or a pattern such as "data/train_*.bin", or a list of
/// those.
class Paths {
 public:
  template <std::convertible_to<std::filesystem::path> Path>
  Paths(const Path& path) : all_(1, path) {}
  Paths(std::initializer_list<std::filesystem::path> paths) : all_(paths) {}
  Paths(std::vector<std::filesystem::path> paths) : all_(std::move(paths)) {}

  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  std::vector<std::filesystem::path> all_;
};

}  // namespace lockstep
