#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/launch/environment.hpp>
#include <lockstep/detail/transport/c10d.hpp>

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
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace lockstep::detail {

/// A rank's channels. Collectives are numbered on each, which shows who has not reached one.
enum class ChannelId { host, device, step };

/// What a rank publishes with each heartbeat.
struct RankStatus {
  std::int64_t heartbeats = 0;                ///< Stops rising if the process freezes.
  std::array<std::int64_t, 3> collectives{};  ///< Begun so far, by channel.
  std::int64_t update_waits_for = 0;  ///< The step channel's collective that its update waits for, or 0.
  std::string activity = "before its start";

  std::int64_t begun(ChannelId channel) const { return collectives[static_cast<std::size_t>(channel)]; }
};

/// Why a job ends early.
struct JobFailure {
  int rank = 0;
  bool vanished = false;  ///< The rank died without reporting, so only its parent knows how.
  std::string text{};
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
  /// `tell` gets the missing ranks, once, if that takes longer than `patience`.
  static JobStore rendezvous(const StorePtr& store, const Membership& member,
                             std::chrono::milliseconds timeout, std::chrono::milliseconds patience,
                             const std::function<void(const std::string&)>& tell) {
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
        if (next_count == patience && (member.rank == 0 || !job.keys_->check({everyone[0]}))) tell(missing);
        next_count += patience;
      }
      std::this_thread::sleep_for(pause);
    }
  }

  StorePtr section(const std::string& name) const { return with_prefix(name, keys_); }

  void publish(int rank, const RankStatus& status) const {
    keys_->set(fmt::format("status/{}", rank),
               fmt::format("{} {} {} {}", status.heartbeats, fmt::join(status.collectives, " "),
                           status.update_waits_for, status.activity));
  }

  RankStatus status(int rank) const {
    const auto entry = read(fmt::format("status/{}", rank));
    return entry ? parse_status(*entry) : RankStatus();
  }

  /// In one request, once all ranks have joined.
  std::vector<RankStatus> all_statuses(int ranks) const {
    std::vector<RankStatus> statuses;
    for (const auto& entry : keys_->multiGet(keys_of("status", ranks)))
      statuses.push_back(parse_status({entry.begin(), entry.end()}));
    return statuses;
  }

  /// True for one rank of the job.
  bool elect(int rank) const {
    const auto own = std::to_string(rank);
    return keys_->compareSet("elected", "", own) == own;
  }

  /// Only the first proposal of a job is kept.
  void propose(const JobFailure& failure) const {
    keys_->compareSet("failure", "", fmt::format("{} {:d} {}", failure.rank, failure.vanished, failure.text));
  }

  std::optional<JobFailure> failure() const {
    const auto entry = read("failure");
    if (!entry) return std::nullopt;
    JobFailure failure;
    std::istringstream text(*entry);
    text >> failure.rank >> failure.vanished;
    std::getline(text >> std::ws, failure.text, '\0');
    return failure;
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

  static RankStatus parse_status(const std::string& entry) {
    RankStatus status;
    std::istringstream text(entry);
    text >> status.heartbeats;
    for (auto& count : status.collectives) text >> count;
    text >> status.update_waits_for;
    std::getline(text >> std::ws, status.activity);
    return status;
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

}  // namespace lockstep::detail
