#pragma once

#include <lockstep/comm/c10d.hpp>
#include <lockstep/comm/whereabouts.hpp>

#include <array>
#include <chrono>
#include <random>
#include <sstream>
#include <thread>

namespace lockstep::detail {

/// A rank's channels. Collectives are numbered on each, which shows who has not reached one.
enum class Lane { host, device, step };

/// What a rank last said of itself.
struct Sighting {
  std::int64_t pulses = 0;                    ///< Stands still when the process does.
  std::array<std::int64_t, 3> collectives{};  ///< Begun so far, by lane.
  std::int64_t update_awaits = 0;  ///< The collective of the step lane that holds up its update, if any.
  std::string whereabouts = "before its start";

  std::int64_t begun(Lane lane) const { return collectives[static_cast<std::size_t>(lane)]; }
};

/// Why a job ends early.
struct Cause {
  int rank = 0;
  bool vanished = false;  ///< The rank ended without a word, so only its parent knows how.
  std::string text{};
};

/// The job's notices in c10d's store. Any call can block for good when the network is cut.
class Board {
 public:
  /// The board of the latest start in this store.
  explicit Board(const StorePtr& store) : Board(store, store->add(starts_key, 0)) {}

  /// Collective. Returns an empty board once all ranks have come. torchrun keeps its store over restarts,
  /// and its restart count differs between hosts, so rank 0 numbers the starts and welcomes each process
  /// by a token that no earlier start can have seen.
  static Board meet(const StorePtr& store, const Membership& member, std::chrono::milliseconds timeout) {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    std::random_device entropy;
    const auto token = fmt::format("{} {:x}{:x}", member.size, entropy(), entropy());
    std::vector<std::string> everyone;
    everyone.reserve(member.size);
    for (int rank = 0; rank < member.size; ++rank) everyone.push_back(fmt::format("here/{}", rank));

    if (member.rank == 0) store->add(starts_key, 1);
    for (std::chrono::milliseconds pause(2);; pause = std::min(pause * 2, longest_pause)) {
      Board board(store);
      board.store_->set(everyone[member.rank], token);
      if (member.rank == 0 && board.store_->check(everyone)) {
        board.welcome(everyone);
        return board;
      }
      if (board.store_->check({"welcome/" + token})) return board;
      if (std::chrono::steady_clock::now() > deadline) board.fail_to_meet(everyone, timeout);
      std::this_thread::sleep_for(pause);
    }
  }

  StorePtr section(const std::string& name) const { return with_prefix(name, store_); }

  void post(int rank, const Sighting& seen) const {
    store_->set(fmt::format("seen/{}", rank),
                fmt::format("{} {} {} {}", seen.pulses, fmt::join(seen.collectives, " "), seen.update_awaits,
                            seen.whereabouts));
  }

  Sighting sighting(int rank) const {
    Sighting seen;
    if (const auto notice = read(fmt::format("seen/{}", rank))) {
      std::istringstream text(*notice);
      text >> seen.pulses;
      for (auto& count : seen.collectives) text >> count;
      text >> seen.update_awaits;
      std::getline(text >> std::ws, seen.whereabouts);
    }
    return seen;
  }

  /// The first proposal of the job stands.
  void propose(const Cause& cause) const {
    store_->compareSet("cause", "", fmt::format("{} {:d} {}", cause.rank, cause.vanished, cause.text));
  }

  std::optional<Cause> cause() const {
    const auto notice = read("cause");
    if (!notice) return std::nullopt;
    Cause cause;
    std::istringstream text(*notice);
    text >> cause.rank >> cause.vanished;
    std::getline(text >> std::ws, cause.text, '\0');
    return cause;
  }

  /// Adds to the count of ranks that have read the cause, and returns it.
  std::int64_t count_informed(std::int64_t more) const { return store_->add("informed", more); }

 private:
  static constexpr const char* starts_key = "lockstep/starts";
  static constexpr std::chrono::milliseconds longest_pause{50};

  Board(const StorePtr& store, std::int64_t start)
      : store_(with_prefix(fmt::format("lockstep/{}", start), store)) {}

  std::optional<std::string> read(const std::string& key) const {
    return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }

  void welcome(const std::vector<std::string>& everyone) const {
    for (std::size_t rank = 0; rank < everyone.size(); ++rank) {
      const auto token = store_->get_to_str(everyone[rank]);
      require<GroupError>(std::stoul(token) == everyone.size(),
                          "rank {} was told of {} ranks, and rank 0 of {}; give all the same WORLD_SIZE",
                          rank, std::stoul(token), everyone.size());
      store_->set("welcome/" + token, "yes");
    }
  }

  [[noreturn]] void fail_to_meet(const std::vector<std::string>& everyone,
                                 std::chrono::milliseconds timeout) const {
    std::vector<int> missing;
    for (std::size_t rank = 0; rank < everyone.size(); ++rank) {
      if (!store_->check({everyone[rank]})) missing.push_back(static_cast<int>(rank));
    }
    require<GroupError>(!missing.empty(), "rank 0 did not answer; check that no two processes have one rank");
    fail<GroupError>("{} did not come within {:g} s; check that all were started, or raise start_timeout",
                     describe_ranks(missing), std::chrono::duration<double>(timeout).count());
  }

  StorePtr store_;
};

/// For a rank that waits in its latest collective of the host lane. If the next rank has not begun that one,
/// and waits in an update for a collective that this rank has not begun, neither can ever go on. Some rank
/// has such a neighbour whenever the job is split that way, so one look each is enough.
inline std::optional<std::string> find_deadlock(const Board& board, const Membership& member,
                                                const Sighting& mine) {
  const int next = (member.rank + 1) % member.size;
  const auto other = board.sighting(next);
  if (other.begun(Lane::host) >= mine.begun(Lane::host) || other.update_awaits <= mine.begun(Lane::step)) {
    return std::nullopt;
  }
  return fmt::format(
      "rank {} waits in a collective {}, while rank {} waits for it {}; look for a collective call, a break "
      "or a return that only some ranks reach",
      member.rank, mine.whereabouts, next, other.whereabouts);
}

/// Says who has not begun collective `number` of a lane, and who is frozen. Takes `observation` to tell.
inline std::string list_missing_ranks(const Board& board, const Membership& member, Lane lane,
                                      std::int64_t number, std::chrono::milliseconds observation) {
  std::vector<std::int64_t> pulses;
  pulses.reserve(member.size);
  for (int rank = 0; rank < member.size; ++rank) pulses.push_back(board.sighting(rank).pulses);
  // This rank's own pulse must go on meanwhile, since others may be asking the same.
  auto mine = board.sighting(member.rank);
  for (int beat = 0; beat < 4; ++beat) {
    std::this_thread::sleep_for(observation / 4);
    ++mine.pulses;
    board.post(member.rank, mine);
  }

  std::vector<int> missing;
  std::vector<std::string> notes(member.size);
  for (int rank = 0; rank < member.size; ++rank) {
    const auto seen = board.sighting(rank);
    const bool behind = seen.begun(lane) < number;
    const bool silent = seen.pulses == pulses[rank];
    if (rank == member.rank || !(behind || silent)) continue;
    missing.push_back(rank);
    notes[rank] = fmt::format("last seen {}{}", seen.whereabouts, silent ? ", and no longer answering" : "");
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
