#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/error.hpp>

#include <link.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <string_view>
#include <system_error>

namespace lockstep::detail {

/// LibTorch unpacks a package into a temporary folder, which a killed process leaves behind. This marks such
/// a folder with a lock that dies with the process, and removes those whose lock is free.
class UnpackedFolder {
 public:
  /// Make it before LibTorch loads the package, and call `claim` after.
  UnpackedFolder() : before_(loaded_folders()) {}

  void claim() {
    for (const auto& folder : loaded_folders()) {
      if (before_.contains(folder)) continue;
      lock_.emplace(folder / "lock", File::Mode::write);
      std::error_code ignored;
      // The mark appears only once it is locked.
      if (::flock(lock_->descriptor(), LOCK_EX) == 0)
        std::filesystem::rename(folder / "lock", folder / mark, ignored);
      for (const auto& other : std::filesystem::directory_iterator(folder.parent_path(), ignored)) {
        if (is_abandoned(other.path())) std::filesystem::remove_all(other.path(), ignored);
      }
      return;
    }
  }

 private:
  using Folders = std::set<std::filesystem::path>;
  static constexpr const char* mark = ".lockstep-unpacked";

  /// A package's code is in FOLDER/ARCHIVE/data/aotinductor.
  static Folders loaded_folders() {
    Folders folders;
    ::dl_iterate_phdr(
        [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
          const std::string_view path = library->dlpi_name;
          if (const auto at = path.rfind("/data/aotinductor/"); at != path.npos)
            static_cast<Folders*>(found)->insert(std::filesystem::path(path.substr(0, at)).parent_path());
          return 0;
        },
        &folders);
    return folders;
  }

  static bool is_abandoned(const std::filesystem::path& folder) {
    struct stat status{};
    if (::lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != ::getuid())
      return false;
    try {
      return ::flock(File(folder / mark).descriptor(), LOCK_EX | LOCK_NB) == 0;
    } catch (const FileError&) {
      return false;
    }
  }

  Folders before_;
  std::optional<File> lock_;
};

}  // namespace lockstep::detail
