#pragma once

#include <lockstep/comm/detail/activity.hpp>
#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/detail/overlap_vote.hpp>
#include <lockstep/comm/detail/wire.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace lockstep::detail {

/// For the training step alone, so that a stray collective can never pair with gradients.
inline Channel& step_channel(const Group& group) {
  require<UsageError>(group.size() > 1, "Group: a group of one has no channel; skip the collective");
  return *state_of(group).step_channel;
}

inline void note_step(const Group& group, std::int64_t step) {
  auto& activity = *state_of(group).activity;
  activity.step = step;
  if (auto* notes = activity.notes.load()) notes->step = step;
}

/// Labels a scope of the main thread for failure reports. `label` must be a literal. All ranks must make a
/// collective call of the Group under the same label.
class ActivityScope {
 public:
  ActivityScope(const Group& group, const char* label)
      : activity_(state_of(group).activity), outer_(activity_->label.exchange(label)) {}
  ActivityScope(const ActivityScope&) = delete;
  ActivityScope& operator=(const ActivityScope&) = delete;
  ~ActivityScope() { activity_->label = outer_; }

 private:
  std::shared_ptr<Activity> activity_;
  const char* outer_;
};

/// Collective. Throws unless all that the ranks' devices were given has ended, with no rank's NCCL aborted: a
/// rank that aborts can send garbage to one that does not yet know of the failure.
inline void require_sound_results(const Group& group) {
  if (group.size() == 1 || !step_channel(group).is_nccl()) return;
  wait_for_device(group.device());
  group.barrier();
}

/// Collective.
inline void require_clear_step_channel(const Group& group) {
  auto& state = state_of(group);
  decline_overlap(state);
  const auto counts = group.all_gather(
      std::array{state.abandoned_collectives.load(), state.overlap_vote ? state.overlap_vote->count() : 0});
  require<GroupError>(std::ranges::count(counts, counts[0]) == group.size(),
                      "Group: an earlier loop was left before its update, with gradients sent by only some "
                      "ranks; start the job again, or call steps() on that Run before it is destroyed");
}

/// Collective. Gathers any value that `encode` takes, by rank.
template <class T>
std::vector<T> all_gather_encoded(const Group& group, const T& value) {
  std::vector<T> by_rank;
  by_rank.reserve(group.size());
  for (const auto& bytes : group.all_gather(encode(value))) by_rank.push_back(decode<T>(bytes));
  return by_rank;
}

/// Collective. Unless all ranks give the same names and values in the same order, throws on all of them.
inline void require_agreement(const Group& group, const NamedTexts& named_values) {
  const auto mine = encode(named_values);
  if (group.all_reduce(group.broadcast(mine) == mine, Reduce::min)) return;

  std::vector<std::string> names;
  std::map<std::string, std::vector<std::string>> values;
  const auto texts = all_gather_encoded(group, named_values);
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    for (const auto& [name, value] : texts[rank]) {
      const auto [entry, is_new] = values.try_emplace(name, texts.size(), "(absent)");
      if (is_new) names.push_back(name);
      entry->second[rank] = value.empty() ? "(empty)" : value;
    }
  }
  std::string differences;
  int shown = 0;
  for (const auto& name : names) {
    const auto& by_rank = values[name];
    const bool differs = std::count(by_rank.begin(), by_rank.end(), by_rank[0]) != group.size();
    if (differs && shown++ < 5) differences += fmt::format("\n{} differs:{}", name, list_by_rank(by_rank));
  }
  fail<GroupError>("Group: the ranks disagree; start all of them with the same program, options and data{}",
                   differences.empty() ? "\nthey list the same things in different orders" : differences);
}

/// An exception on its way to the other ranks.
struct RankError {
  enum class Kind { none, option, usage, file, other };
  Kind kind = Kind::none;
  std::string message{};

  void fields(auto&& field) {
    field("kind", kind);
    field("message", message);
  }

  static RankError from(const std::exception_ptr& error) {
    try {
      if (error) std::rethrow_exception(error);
      return {};
    } catch (const OptionError& known) {
      return {Kind::option, known.what()};
    } catch (const UsageError& known) {
      return {Kind::usage, known.what()};
    } catch (const FileError& known) {
      return {Kind::file, known.what()};
    } catch (const std::exception& other) {
      return {Kind::other, other.what()};
    } catch (...) {
      return {Kind::other, "an exception of unknown type"};
    }
  }

  void throw_if_any(std::size_t rank) const {
    if (kind == Kind::none) return;
    const auto text = fmt::format("{} (on rank {})", message, rank);
    if (kind == Kind::option) throw OptionError(text);
    if (kind == Kind::usage) throw UsageError(text);
    if (kind == Kind::file) throw FileError(text);
    throw Error(text);
  }
};

/// Collective. Does `work` on each rank, and throws on all if it throws on any. `work` is not collective.
inline void succeed_together(const Group& group, const std::function<void()>& work) {
  std::exception_ptr own;
  try {
    work();
  } catch (...) {
    own = std::current_exception();
  }
  const auto errors = all_gather_encoded(group, RankError::from(own));
  if (own) std::rethrow_exception(own);
  for (std::size_t rank = 0; rank < errors.size(); ++rank) errors[rank].throw_if_any(rank);
}

}  // namespace lockstep::detail
