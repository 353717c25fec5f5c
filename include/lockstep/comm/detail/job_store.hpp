#pragma once

#include <lockstep/comm/detail/c10d.hpp>
#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/wire.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace lockstep::detail {

/// A rank's channels. Collectives are numbered on each, which shows who has not reached one.
enum class ChannelId { host, device, step, vote };

/// A collective's number for each channel.
using ChannelNumbers = std::array<std::int64_t, 4>;

/// What a rank publishes with each heartbeat.
struct RankStatus {
  std::int64_t heartbeats = 0;   ///< Stops rising if the process freezes.
  ChannelNumbers collectives{};  ///< Begun so far.
  ChannelNumbers waits_for{};    ///< What its training step cannot go on without, or 0.
  std::string activity = "before its start";

  std::int64_t begun(ChannelId channel) const { return collectives[static_cast<std::size_t>(channel)]; }

  void fields(auto&& field) {
    field("heartbeats", heartbeats);
    field("collectives", collectives);
    field("waits_for", waits_for);
    field("activity", activity);
  }
};

/// Why a job ends early.
struct JobFailure {
  int rank = 0;
  bool vanished = false;  ///< The rank died without reporting, so only its parent knows how.
  std::string text{};

  void fields(auto&& field) {
    field("rank", rank);
    field("vanished", vanished);
    field("text", text);
  }
};

/// The ranks' statuses and the job's failure, kept in c10d's store. Any call can block for good when the
/// network is cut.
class JobStore {
 public:
  /// The keys of the latest start of a job in this store.
  explicit JobStore(const StorePtr& store) : JobStore(store, store->add(starts_key, 0)) {}

  /// Collective. Returns once all ranks have joined. torchrun keeps its store over restarts,
  /// and its restart count differs between hosts, so rank 0 numbers the starts and admits each process
  /// by a token that no earlier start can have seen.
  /// `notify` gets the missing ranks, once, if that takes longer than `patience`.
  static JobStore rendezvous(const StorePtr& store, const Membership& member,
                             std::chrono::milliseconds timeout, std::chrono::milliseconds patience,
                             const std::function<void(const std::string&)>& notify) {
    const auto start = std::chrono::steady_clock::now();
    std::random_device entropy;
    const auto token = fmt::format("{} {:x}{:x}", member.size, entropy(), entropy());
    const auto everyone = keys_of("joined", member.size);
    // All ranks ask one server.
    const std::chrono::milliseconds longest_pause(std::max(50, member.size));

    if (member.rank == 0) store->add(starts_key, 1);
    auto next_count = patience;
    for (std::chrono::milliseconds pause(2);; pause = std::min(pause * 2, longest_pause)) {
      JobStore job(store);
      job.publish(member.rank, {});
      job.keys_->set(everyone[member.rank], token);
      if (member.rank == 0 && job.keys_->check(everyone)) {
        job.admit(everyone);
        return job;
      }
      if (job.keys_->check({"admitted/" + token})) return job;
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > std::min(timeout, next_count)) {
        const auto missing = job.find_missing(member, everyone);
        require<GroupError>(waited <= timeout,
                            "{} did not come within {:g} s; check that all were started, each with a rank of "
                            "its own, or raise start_timeout",
                            missing, std::chrono::duration<double>(timeout).count());
        if (next_count == patience && (member.rank == 0 || !job.keys_->check({everyone[0]}))) notify(missing);
        next_count += patience;
      }
      std::this_thread::sleep_for(pause);
    }
  }

  StorePtr section(const std::string& name) const { return with_prefix(name, keys_); }

  void publish(int rank, const RankStatus& status) const {
    keys_->set(fmt::format("status/{}", rank), encode(status));
  }

  RankStatus status(int rank) const {
    const auto entry = read(fmt::format("status/{}", rank));
    return entry ? decode<RankStatus>(*entry) : RankStatus();
  }

  /// In one request, once all ranks have joined.
  std::vector<RankStatus> all_statuses(int ranks) const {
    std::vector<RankStatus> statuses;
    for (const auto& entry : keys_->multiGet(keys_of("status", ranks)))
      statuses.push_back(decode<RankStatus>(std::string(entry.begin(), entry.end())));
    return statuses;
  }

  /// True for one rank of the job.
  bool elect(int rank) const {
    const auto own = std::to_string(rank);
    return keys_->compareSet("elected", "", own) == own;
  }

  /// Only the first proposal of a job is kept.
  void propose(const JobFailure& failure) const { keys_->compareSet("failure", "", encode(failure)); }

  std::optional<JobFailure> failure() const {
    const auto entry = read("failure");
    return entry ? std::optional(decode<JobFailure>(*entry)) : std::nullopt;
  }

  /// Adds to the count of ranks that have read the failure, and returns it.
  std::int64_t count_informed(std::int64_t more) const { return keys_->add("informed", more); }

 private:
  static constexpr const char* starts_key = "lockstep/starts";

  JobStore(const StorePtr& store, std::int64_t start)
      : keys_(with_prefix(fmt::format("lockstep/{}", start), store)) {}

  static std::vector<std::string> keys_of(const char* kind, int ranks) {
    std::vector<std::string> keys;
    keys.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) keys.push_back(fmt::format("{}/{}", kind, rank));
    return keys;
  }

  std::optional<std::string> read(const std::string& key) const {
    return keys_->check({key}) ? std::optional(keys_->get_to_str(key)) : std::nullopt;
  }

  void admit(const std::vector<std::string>& everyone) const {
    for (std::size_t rank = 0; rank < everyone.size(); ++rank) {
      const auto token = keys_->get_to_str(everyone[rank]);
      require<GroupError>(std::stoul(token) == everyone.size(),
                          "rank {} was told of {} ranks, and rank 0 of {}; give all the same WORLD_SIZE",
                          rank, std::stoul(token), everyone.size());
      keys_->set("admitted/" + token, "yes");
    }
  }

  /// Only rank 0 counts. The others read what it last found.
  std::string find_missing(const Membership& member, const std::vector<std::string>& everyone) const {
    if (member.rank != 0) return read("missing").value_or("rank 0");
    std::vector<int> missing;
    for (int rank = 0; rank < member.size; ++rank) {
      if (!keys_->check({everyone[rank]})) missing.push_back(rank);
    }
    auto text = missing.empty() ? "the last rank" : describe_ranks(missing);
    keys_->set("missing", text);
    return text;
  }

  StorePtr keys_;
};

/// For a rank that waits in its latest collective of the host channel. If the next rank has not begun that
/// one, and waits in its step for a collective that this rank has not begun, neither can ever go on. Some
/// rank has such a neighbour whenever the job is split that way, so each rank checks only its next.
inline std::optional<std::string> find_deadlock(const JobStore& store, const Membership& member,
                                                const RankStatus& mine) {
  const int next = (member.rank + 1) % member.size;
  const auto other = store.status(next);
  if (other.begun(ChannelId::host) >= mine.begun(ChannelId::host) ||
      std::ranges::equal(other.waits_for, mine.collectives, std::less_equal())) {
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

inline void print_failure(std::string_view text) { note("{}", text); }

}  // namespace lockstep::detail
