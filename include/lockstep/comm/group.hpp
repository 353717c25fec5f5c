#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/detail/wire.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/layout.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <fmt/format.h>

#include <cmath>
#include <concepts>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

class Group;

namespace detail {

GroupState& state_of(const Group& group);
Group make_group(std::shared_ptr<GroupState> state);

}  // namespace detail

/// The processes of a job, as one of them sees it. A cheap handle: copies are the same group.
/// Every rank must make the same collective calls in the same order, from one thread at a time.
class Group {
 public:
  /// This process alone.
  static Group single(c10::Device device = c10::kCPU);

  int rank() const { return state_->rank; }
  int size() const { return state_->size; }
  int local_rank() const { return state_->local_rank; }
  int local_size() const { return state_->local_size; }
  bool is_main() const { return rank() == 0; }
  Layout layout() const { return {.rank = rank(), .world_size = size()}; }
  c10::Device device() const { return state_->device; }

  void barrier() const;

  /// In place. The last bits of a floating-point sum depend on the backend and the number of ranks.
  void all_reduce(const at::Tensor& tensor, Reduce reduce = Reduce::sum) const;

  /// In place.
  void broadcast(const at::Tensor& tensor, int root = 0) const;

  /// All ranks' rows, in rank order, outside autograd. Their numbers may differ; a scalar is one row.
  at::Tensor all_gather(const at::Tensor& tensor) const;

  /// Combines in rank order on the host, so every rank gets the same bits. A NaN wins in min and max.
  template <class T>
    requires std::is_arithmetic_v<T>
  [[nodiscard]] T all_reduce(T value, Reduce reduce = Reduce::sum) const {
    const auto values = gather_values(
        fmt::format("all_reduce({}) of {}", name(reduce), detail::describe_value_type<T>()), value);
    T result = values[0];
    for (std::size_t rank = 1; rank < values.size(); ++rank) {
      const T next = values[rank];
      if (reduce == Reduce::sum) {
        result = static_cast<T>(result + next);
      } else if (std::isnan(next) || (reduce == Reduce::min ? next < result : next > result)) {
        result = next;
      }
    }
    return result;
  }

  template <detail::SmallValue T>
  [[nodiscard]] T broadcast(const T& value, int root = 0) const {
    require_root(root);
    if (size() == 1) return value;
    return detail::value_from_bytes<T>(
        broadcast_payload(fmt::format("broadcast from rank {} of {}", root, detail::describe_value_type<T>()),
                          detail::value_bytes(value), root));
  }

  /// Every rank's value, in rank order. Strings and vectors may differ in length.
  template <detail::SmallValue T>
  std::vector<T> all_gather(const T& value) const {
    return gather_values("all_gather of " + detail::describe_value_type<T>(), value);
  }

  /// Collective. Rank 0 runs `work` to its end before the others begin it, as when it fills a cache.
  template <std::invocable Work>
  auto main_first(Work&& work) const {
    return in_turn(is_main(), work);
  }

  /// Like `main_first`, with the first rank of each host, for a cache on a local disk.
  template <std::invocable Work>
  auto local_main_first(Work&& work) const {
    return in_turn(local_rank() == 0, work);
  }

  /// One line on the standard output of rank 0, and nothing on the others. Not a collective.
  void print(std::string_view line) const;
  template <class... Args>
    requires(sizeof...(Args) > 0)
  void print(fmt::format_string<Args...> format, Args&&... args) const {
    print(fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  friend detail::GroupState& detail::state_of(const Group& group);
  friend Group detail::make_group(std::shared_ptr<detail::GroupState> state);

  explicit Group(std::shared_ptr<detail::GroupState> state) : state_(std::move(state)) {}

  static const char* name(Reduce reduce);
  static std::string describe(const at::Tensor& tensor, std::size_t first_dimension = 0);
  static at::Tensor flat(const at::Tensor& tensor);
  static void write_back(const at::Tensor& values, const at::Tensor& tensor);
  void require_dense(const at::Tensor& tensor, std::string_view call) const;
  void require_root(int root) const;
  void change_turns() const;
  std::string broadcast_payload(std::string_view call, std::string_view payload, int root) const;
  detail::Channel& channel_for(const at::Tensor& tensor) const;
  std::vector<std::string> gather_payloads(std::string_view call, std::string_view payload = {}) const;

  template <class T>
  std::vector<T> gather_values(std::string_view call, const T& value) const {
    if (size() == 1) return std::vector<T>(1, value);
    std::vector<T> values;
    values.reserve(size());
    for (const auto& bytes : gather_payloads(call, detail::value_bytes(value))) {
      values.push_back(detail::value_from_bytes<T>(bytes));
    }
    return values;
  }

  template <class Work>
  auto in_turn(bool first, Work& work) const {
    if (!first) change_turns();
    if constexpr (std::is_void_v<std::invoke_result_t<Work&>>) {
      work();
      if (first) change_turns();
    } else {
      auto result = work();
      if (first) change_turns();
      return result;
    }
  }

  std::shared_ptr<detail::GroupState> state_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/comm/group_inl.hpp>
#endif
