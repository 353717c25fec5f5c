#pragma once

#include <lockstep/comm/detail/activity.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/detail/overlap_vote.hpp>
#include <lockstep/comm/detail/wire.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>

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

/// Collective. `bytes` are padded to `size`, which all ranks share.
inline at::Tensor all_gather_bytes(GroupState& group, std::string_view bytes, std::size_t size) {
  const auto mine = at::zeros({static_cast<std::int64_t>(size)}, at::kByte);
  bytes.copy(static_cast<char*>(mine.data_ptr()), size);
  auto all = at::empty({mine.numel() * group.size}, at::kByte);
  group.host_channel->all_gather(all, mine).wait();
  return all;
}

/// Collective, for several ranks. Checks that all make the same `call`.
inline std::vector<CallFrame> all_gather_frames(GroupState& group, std::string_view call,
                                                std::string_view payload) {
  decline_overlap(group);
  CallFrame mine{.step = group.activity->step,
                 .step_collectives = group.step_channel ? group.step_channel->begun() : 0,
                 .payload_size = payload.size()};
  call.copy(mine.call.data(), mine.call.size() - 1);
  std::string_view(group.activity->label.load()).copy(mine.label.data(), mine.label.size() - 1);
  payload.copy(mine.payload.data(), mine.payload.size());
  const auto gathered = all_gather_bytes(group, value_bytes(mine), sizeof(CallFrame));
  const auto* first = static_cast<const CallFrame*>(gathered.const_data_ptr());
  std::vector frames(first, first + group.size);
  require_same_call(frames);
  group.step_channel_is_uneven = std::ranges::any_of(
      frames, [&](const CallFrame& frame) { return frame.step_collectives != mine.step_collectives; });
  return frames;
}

/// Collective. Checks the call, and returns each rank's payload.
inline std::vector<std::string> all_gather_checked(GroupState& group, std::string_view call,
                                                   std::string_view payload = {}) {
  const auto frames = all_gather_frames(group, call, payload);
  const auto longest = std::ranges::max_element(frames, {}, &CallFrame::payload_size)->payload_size;
  const auto whole =
      longest > frames[0].payload.size() ? all_gather_bytes(group, payload, longest) : at::Tensor();
  std::vector<std::string> payloads;
  payloads.reserve(frames.size());
  for (const auto& frame : frames) {
    payloads.emplace_back(whole.defined()
                              ? static_cast<const char*>(whole.const_data_ptr()) + payloads.size() * longest
                              : frame.payload.data(),
                          frame.payload_size);
  }
  return payloads;
}

/// Collective. Checks the call, and returns the payload of `root`.
inline std::string broadcast_checked(GroupState& group, std::string_view call, std::string_view payload,
                                     int root) {
  if (group.rank != root) payload = {};
  const auto frame = all_gather_frames(group, call, payload)[root];
  if (frame.payload_size <= frame.payload.size()) return {frame.payload.data(), frame.payload_size};
  const auto whole = at::empty({static_cast<std::int64_t>(frame.payload_size)}, at::kByte);
  payload.copy(static_cast<char*>(whole.data_ptr()), payload.size());
  group.host_channel->broadcast(whole, root).wait();
  return {static_cast<const char*>(whole.const_data_ptr()), frame.payload_size};
}

}  // namespace lockstep::detail
