#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/detail/file_selection.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/paths.hpp>

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE std::vector<std::filesystem::path> list_files(const Paths& paths,
                                                              const std::vector<std::string>& extensions) {
  return detail::FileSelection(paths, extensions).taken();
}

}  // namespace lockstep
