#pragma once

#include <lockstep/comm/channel.hpp>
#include <lockstep/comm/whereabouts.hpp>
#include <lockstep/core/error.hpp>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace lockstep::detail {

template <class T>
concept PlainValue = std::is_trivially_copyable_v<T> && std::default_initializable<T> &&
                     !std::is_pointer_v<T> && !std::is_array_v<T> && !std::same_as<T, std::string_view>;

template <class T>
concept PlainSequence = std::same_as<T, std::string> ||
                        (std::same_as<T, std::vector<typename T::value_type>> &&
                         PlainValue<typename T::value_type> && !std::same_as<typename T::value_type, bool>);

/// What can travel between ranks as its bytes.
template <class T>
concept SmallValue = PlainValue<T> || PlainSequence<T>;

template <SmallValue T>
std::string_view value_bytes(const T& value) {
  if constexpr (PlainSequence<T>) {
    return {reinterpret_cast<const char*>(value.data()), value.size() * sizeof(typename T::value_type)};
  } else {
    return {reinterpret_cast<const char*>(&value), sizeof(T)};
  }
}

template <SmallValue T>
T value_from_bytes(std::string_view bytes) {
  T value{};
  if constexpr (PlainSequence<T>) {
    value.resize(bytes.size() / sizeof(typename T::value_type));
    bytes.copy(reinterpret_cast<char*>(value.data()), bytes.size());
  } else {
    bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  }
  return value;
}

template <SmallValue T>
std::string describe_value_type() {
  if constexpr (std::same_as<T, std::string>) {
    return "string";
  } else if constexpr (PlainSequence<T>) {
    return "vector of " + describe_value_type<typename T::value_type>();
  } else {
    return fmt::format("{}-byte {}", sizeof(T),
                       std::floating_point<T> ? "float" : (std::integral<T> ? "integer" : "value"));
  }
}

/// What the handles of one group share.
struct GroupState {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  c10::Device device = c10::kCPU;
  std::shared_ptr<Whereabouts> whereabouts = std::make_shared<Whereabouts>();
  std::atomic<bool> interrupted = false;
  // A group of one has no channels.
  std::shared_ptr<Channel> host_channel{};
  std::shared_ptr<Channel> device_channel{};
  std::shared_ptr<Channel> step_channel{};
};

/// Every collective of a Group opens with one of these from each rank. Their size is fixed, so they pair
/// safely whatever the ranks called; Gloo would abort on unequal sizes. Short values ride along.
struct CallFrame {
  std::array<char, 160> call{};
  std::array<char, 32> place{};
  std::int64_t step = 0;
  std::size_t payload_size = 0;
  std::array<char, 816> payload{};
};

inline void require_same_call(std::span<const CallFrame> frames) {
  const auto same = [&](const CallFrame& frame) {
    return frame.call == frames[0].call && frame.place == frames[0].place;
  };
  if (std::all_of(frames.begin(), frames.end(), same)) return;
  std::vector<std::string> calls;
  calls.reserve(frames.size());
  for (const auto& frame : frames) {
    calls.push_back(
        fmt::format("{}, {}", frame.call.data(), describe_whereabouts(frame.place.data(), frame.step)));
  }
  fail<GroupError>(
      "Group: the ranks reached different collectives; every rank must make the same calls in the same "
      "order{}",
      list_by_rank(calls));
}

/// Collective, for several ranks. Checks that all make the same `call`, and returns each one's payload.
inline std::vector<std::string> exchange_payloads(const GroupState& group, std::string_view call,
                                                  std::string_view payload = {}) {
  const auto ranks = static_cast<std::size_t>(group.size);
  const auto gather = [&](std::string_view bytes, std::size_t padded_size) {
    const auto mine = at::zeros({static_cast<std::int64_t>(padded_size)}, at::kByte);
    bytes.copy(static_cast<char*>(mine.data_ptr()), padded_size);
    auto all = at::empty({mine.numel() * group.size}, at::kByte);
    group.host_channel->all_gather(all, mine).wait();
    return all;
  };

  CallFrame mine{.step = group.whereabouts->step, .payload_size = payload.size()};
  call.copy(mine.call.data(), mine.call.size() - 1);
  std::string_view(group.whereabouts->place.load()).copy(mine.place.data(), mine.place.size() - 1);
  payload.copy(mine.payload.data(), mine.payload.size());
  const auto gathered = gather(value_bytes(mine), sizeof(CallFrame));
  const std::span frames(static_cast<const CallFrame*>(gathered.const_data_ptr()), ranks);
  require_same_call(frames);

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
