#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/data/paths.hpp>

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

/// For each of `paths` in turn: that file, the matches of that pattern, or the files at any depth under that
/// directory that have one of the extensions, in any case (all files, if none is given). Hidden names and
/// checkpoints are left out. Links are followed, and a file that several lead to is listed once. The order is
/// that of the paths' bytes, on every system.
std::vector<std::filesystem::path> list_files(const Paths& paths,
                                              const std::vector<std::string>& extensions = {});

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/data/file_list_inl.hpp>
#endif
