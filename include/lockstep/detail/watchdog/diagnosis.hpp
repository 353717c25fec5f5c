#pragma once

#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/launch/environment.hpp>
#include <lockstep/detail/watchdog/job_store.hpp>

#include <fmt/format.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace lockstep::detail {

/// For a rank that waits in its latest collective of the host channel. If the next rank has not begun that
/// one, and waits in an update for a collective that this rank has not begun, neither can ever go on. Some
/// rank has such a neighbour whenever the job is split that way, so each rank checks only its next.
inline std::optional<std::string> find_deadlock(const JobStore& store, const Membership& member,
                                                const RankStatus& mine) {
  const int next = (member.rank + 1) % member.size;
  const auto other = store.status(next);
  if (other.begun(ChannelId::host) >= mine.begun(ChannelId::host) ||
      other.update_waits_for <= mine.begun(ChannelId::step)) {
    return std::nullopt;
  }
  return fmt::format(
      "rank {} waits in a collective {}, while rank {} waits for it {}; look for a collective call, a break "
      "or a return that only some ranks reach",
      member.rank, mine.activity, next, other.activity);
}

/// Says who has not begun collective `number` of a channel, and who is frozen. Takes `observation` to tell.
/// Nothing if another rank is doing that: all who wait would ask at once, about everyone.
inline std::optional<std::string> list_missing_ranks(const JobStore& store, const Membership& member,
                                                     ChannelId channel, std::int64_t number,
                                                     std::chrono::milliseconds observation) {
  if (!store.elect(member.rank)) return std::nullopt;
  const auto before = store.all_statuses(member.size);
  std::this_thread::sleep_for(observation);
  const auto after = store.all_statuses(member.size);

  std::vector<int> missing;
  std::vector<std::string> notes(member.size);
  for (int rank = 0; rank < member.size; ++rank) {
    const auto& seen = after[rank];
    const bool behind = seen.begun(channel) < number;
    const bool silent = seen.heartbeats == before[rank].heartbeats;
    if (rank == member.rank || !(behind || silent)) continue;
    missing.push_back(rank);
    notes[rank] = fmt::format("last seen {}{}", seen.activity, silent ? ", and no longer answering" : "");
  }
  if (missing.empty()) return "all ranks have reached it, so check the network between them";
  return fmt::format("{} {} missing{}", describe_ranks(missing), missing.size() == 1 ? "is" : "are",
                     list_by_rank(notes));
}

/// One write, so that the lines of several ranks do not interleave.
inline void print_failure(std::string_view text) {
  std::fputs(fmt::format("lockstep: {}\n", text).c_str(), stderr);
}

}  // namespace lockstep::detail
