// A new run or a branch that is given another run's log sets that aside. These give it back when its run goes
// on.
#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/report/detail/json_log.hpp>
#include <lockstep/report/detail/record_file.hpp>
#include <lockstep/report/detail/tensorboard.hpp>
#include <lockstep/report/record.hpp>

#include <fmt/format.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>

namespace lockstep::detail {

/// The latest step that a run has reported, by whose rate and loss its records are known.
struct LastReport {
  StepRecord record{};
  bool is_branch = false;
};

/// Of `current` and the paths that are `stem` and a number, the run's own. `own_part` is 0 unless one holds
/// the last report, and else grows with what comes before that. A branch may repeat its parent's steps, but
/// lacks the first ones.
inline std::filesystem::path most_own(
    const std::filesystem::path& current, const std::filesystem::path& stem, bool is_branch,
    const std::function<std::int64_t(const std::filesystem::path&)>& own_part) {
  auto best = current;
  std::int64_t best_part = -1;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(stem.parent_path(), error)) {
    const auto& name = entry.path().native();
    if (!name.starts_with(stem.native()) || !parse_integer<int>(name.substr(stem.native().size()))) continue;
    if (best_part < 0) best_part = own_part(current);
    if (const auto part = own_part(entry.path());
        part > 0 && (best_part == 0 || (is_branch ? part < best_part : part > best_part)))
      std::tie(best, best_part) = std::pair(entry.path(), part);
  }
  return best;
}

inline void move_records(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code error;
  std::filesystem::rename(from, to, error);
  if (error) fail_on_file("rename", from, error.value());
}

inline void reclaim_log(const std::filesystem::path& given, const LastReport& report) {
  const auto& last = report.record;
  std::error_code error;
  const auto path = std::filesystem::canonical(given, error);
  if (error) return;
  const auto opening = fmt::format("{{\"step\":{},", last.step);
  const auto mark = fmt::format(R"("lr":{},"loss":{})", json_text_of(last.lr), json_text_of(last.loss));
  const auto own = most_own(path, path.string() + '.', report.is_branch,
                            [&](const std::filesystem::path& file) -> std::int64_t {
                              std::ifstream lines(file);
                              std::int64_t count = 1;
                              for (std::string line; read_record_line(lines, line, file.string()); ++count) {
                                if (line.find(opening) != line.npos)
                                  return line.find(mark) != line.npos ? count : 0;
                              }
                              return 0;
                            });
  if (own == path) return;
  const auto aside = unused_name(path.string() + '.');
  move_records(path, aside);
  move_records(own, path);
  move_records(aside, own);
  note("{} held another run, which is now in {}", path.string(), own.string());
}

inline void reclaim_events(const std::filesystem::path& folder, const LastReport& report) {
  const auto mark = EventLog::summary_of(report.record).substr(0, EventLog::loss_and_lr_bytes);
  const auto own = most_own(
      folder, folder / "earlier-", report.is_branch, [&](const std::filesystem::path& place) -> std::int64_t {
        std::int64_t before = 1;
        for (const auto& path : EventLog::files_in(place)) {
          const File file(path);
          const auto at = file.read_at(0, static_cast<std::size_t>(file.size())).find(mark);
          if (at != std::string::npos) return before + static_cast<std::int64_t>(at);
          before += file.size();
        }
        return 0;
      });
  if (own == folder) return;
  const auto aside = unused_name(folder / "earlier-");
  EventLog::move_files(folder, aside);
  EventLog::move_files(own, folder);
  std::error_code holds_more;
  std::filesystem::remove(own, holds_more);
  note("{} held another run, which is now in {}", folder.string(), aside.string());
}

}  // namespace lockstep::detail
