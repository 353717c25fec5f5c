#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/transport/channel.hpp>
#include <lockstep/detail/transport/group_state.hpp>
#include <lockstep/detail/transport/small_value.hpp>
#include <lockstep/detail/watchdog/activity.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

/// Every collective of a Group opens with one of these from each rank. Their size is fixed, so they pair
/// safely whatever the ranks called; Gloo would abort on unequal sizes. A short payload travels inside.
struct CallFrame {
  std::array<char, 160> call{};
  std::array<char, 32> label{};
  std::int64_t step = 0;
  std::int64_t step_collectives = 0;
  std::size_t payload_size = 0;
  std::array<char, 808> payload{};
};

inline void require_same_call(std::span<const CallFrame> frames) {
  const auto same = [&](const CallFrame& frame) {
    return frame.call == frames[0].call && frame.label == frames[0].label;
  };
  if (std::all_of(frames.begin(), frames.end(), same)) return;
  std::vector<std::string> calls;
  calls.reserve(frames.size());
  for (const auto& frame : frames) {
    calls.push_back(
        fmt::format("{}, {}", frame.call.data(), describe_activity(frame.label.data(), frame.step)));
  }
  fail<GroupError>(
      "Group: the ranks reached different collectives; every rank must make the same calls in the same "
      "order{}",
      list_by_rank(calls));
}

/// Collective, for several ranks. Checks that all make the same `call`, and returns each one's payload.
inline std::vector<std::string> all_gather_checked(GroupState& group, std::string_view call,
                                                   std::string_view payload = {}) {
  const auto ranks = static_cast<std::size_t>(group.size);
  const auto gather = [&](std::string_view bytes, std::size_t padded_size) {
    const auto mine = at::zeros({static_cast<std::int64_t>(padded_size)}, at::kByte);
    bytes.copy(static_cast<char*>(mine.data_ptr()), padded_size);
    auto all = at::empty({mine.numel() * group.size}, at::kByte);
    group.host_channel->all_gather(all, mine).wait();
    return all;
  };

  CallFrame mine{.step = group.activity->step,
                 .step_collectives = group.step_channel ? group.step_channel->begun() : 0,
                 .payload_size = payload.size()};
  call.copy(mine.call.data(), mine.call.size() - 1);
  std::string_view(group.activity->label.load()).copy(mine.label.data(), mine.label.size() - 1);
  payload.copy(mine.payload.data(), mine.payload.size());
  const auto gathered = gather(value_bytes(mine), sizeof(CallFrame));
  const std::span frames(static_cast<const CallFrame*>(gathered.const_data_ptr()), ranks);
  require_same_call(frames);
  group.step_channel_is_uneven = std::ranges::any_of(
      frames, [&](const CallFrame& frame) { return frame.step_collectives != mine.step_collectives; });

  std::size_t longest = 0;
  for (const auto& frame : frames) longest = std::max(longest, frame.payload_size);
  const auto whole = longest > mine.payload.size() ? gather(payload, longest) : at::Tensor();
  std::vector<std::string> payloads;
  payloads.reserve(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    payloads.emplace_back(whole.defined() ? static_cast<const char*>(whole.const_data_ptr()) + rank * longest
                                          : frames[rank].payload.data(),
                          frames[rank].payload_size);
  }
  return payloads;
}

}  // namespace lockstep::detail
