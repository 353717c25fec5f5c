#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/detail/payloads.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/device.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Device.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

/// The backends have no arithmetic for some types.
inline at::ScalarType reducible_type(at::ScalarType type) {
  if (type == at::kBool || type == at::kShort || type == at::kUInt16) return at::kInt;
  if (type == at::kUInt32 || type == at::kUInt64) return at::kLong;
  return c10::isFloat8Type(type) ? at::kFloat : type;
}

}  // namespace detail

LOCKSTEP_INLINE Group Group::single(c10::Device device) {
  auto state = std::make_shared<detail::GroupState>();
  state->device = device.is_cpu() || device.has_index() ? device : c10::Device(device.type(), 0);
  return Group(std::move(state));
}

LOCKSTEP_INLINE void Group::barrier() const {
  if (size() > 1) gather_payloads("barrier");
}

LOCKSTEP_INLINE void Group::all_reduce(const at::Tensor& tensor, Reduce reduce) const {
  require_dense(tensor, "all_reduce");
  if (size() == 1) return;
  gather_payloads(fmt::format("all_reduce({}) of {}", name(reduce), describe(tensor)));
  const auto type = tensor.scalar_type();
  const auto wide = detail::reducible_type(type);
  auto values = flat(type == at::kUInt64 ? tensor.view(wide) : tensor.to(wide));
  // With the top bit flipped, signed integers have the order of unsigned ones.
  const bool flips = type == at::kUInt64 && reduce != Reduce::sum;
  constexpr auto top_bit = std::numeric_limits<std::int64_t>::min();
  if (flips) values = values.bitwise_xor(top_bit);
  channel_for(tensor).all_reduce(values, reduce).wait();
  if (flips) values.bitwise_xor_(top_bit);
  write_back(type == at::kUInt64 ? values.view(type) : values, tensor);
}

LOCKSTEP_INLINE void Group::broadcast(const at::Tensor& tensor, int root) const {
  require_dense(tensor, "broadcast");
  require_root(root);
  if (size() == 1) return;
  gather_payloads(fmt::format("broadcast from rank {} of {}", root, describe(tensor)));
  const auto values = flat(tensor);
  channel_for(tensor).broadcast(values, root).wait();
  if (rank() != root) write_back(values, tensor);
}

LOCKSTEP_INLINE at::Tensor Group::all_gather(const at::Tensor& tensor) const {
  require_dense(tensor, "all_gather");
  const auto rows = tensor.dim() == 0 ? tensor.detach().unsqueeze(0) : tensor.detach();
  if (size() == 1) return rows.clone(at::MemoryFormat::Contiguous);
  const auto counts = gather_values(fmt::format("all_gather of rows of {}", describe(rows, 1)), rows.size(0));
  auto shape = rows.sizes().vec();
  shape[0] = *std::max_element(counts.begin(), counts.end());
  const auto padded = at::zeros(shape, rows.options());
  padded.narrow(0, 0, rows.size(0)).copy_(rows);
  shape.insert(shape.begin(), size());
  const auto all = at::empty(shape, rows.options());
  channel_for(tensor).all_gather(flat(all), flat(padded)).wait();
  std::vector<at::Tensor> parts;
  parts.reserve(counts.size());
  for (const auto count : counts) parts.push_back(all[std::ssize(parts)].narrow(0, 0, count));
  return at::cat(parts);
}

LOCKSTEP_INLINE void Group::print(std::string_view line) const {
  if (!is_main()) return;
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

LOCKSTEP_INLINE const char* Group::name(Reduce reduce) {
  return reduce == Reduce::sum ? "sum" : (reduce == Reduce::min ? "min" : "max");
}

LOCKSTEP_INLINE std::string Group::describe(const at::Tensor& tensor, std::size_t first_dimension) {
  return fmt::format("{}[{}] on {}", c10::toString(tensor.scalar_type()),
                     fmt::join(tensor.sizes().slice(first_dimension), ", "),
                     detail::device_kind(tensor.device()));
}

LOCKSTEP_INLINE at::Tensor Group::flat(const at::Tensor& tensor) {
  return tensor.detach().contiguous().as_strided({tensor.numel()}, {1});
}

LOCKSTEP_INLINE void Group::write_back(const at::Tensor& values, const at::Tensor& tensor) {
  if (!values.is_alias_of(tensor)) tensor.detach().copy_(values.view(tensor.sizes()));
}

LOCKSTEP_INLINE void Group::require_dense(const at::Tensor& tensor, std::string_view call) const {
  detail::require(tensor.defined() && tensor.layout() == at::kStrided,
                  "Group::{}: the tensor is {}; give a dense one", call,
                  tensor.defined() ? "sparse" : "undefined");
  if (size() > 1 && !tensor.is_cpu() && tensor.device() != device()) {
    detail::fail("Group::{}: the tensor is on {}; move it to the CPU or to group.device(), {}", call,
                 tensor.device().str(), device().str());
  }
}

LOCKSTEP_INLINE void Group::require_root(int root) const {
  detail::require(root >= 0 && root < size(), "Group::broadcast: root is {}; give 0 to {}", root, size() - 1);
}

LOCKSTEP_INLINE void Group::change_turns() const {
  auto& waits = state_->activity->waits_for_turn;
  waits = true;
  const auto afterwards = c10::make_scope_exit([&] { waits = false; });
  barrier();
}

LOCKSTEP_INLINE std::string Group::broadcast_payload(std::string_view call, std::string_view payload,
                                                     int root) const {
  return detail::broadcast_checked(*state_, call, payload, root);
}

LOCKSTEP_INLINE detail::Channel& Group::channel_for(const at::Tensor& tensor) const {
  // NCCL can hang if ranks launch on two communicators in different orders.
  return tensor.is_cpu() || state_->step_channel_is_uneven ? *state_->host_channel : *state_->device_channel;
}

LOCKSTEP_INLINE std::vector<std::string> Group::gather_payloads(std::string_view call,
                                                                std::string_view payload) const {
  return detail::all_gather_checked(*state_, call, payload);
}

namespace detail {

LOCKSTEP_INLINE GroupState& state_of(const Group& group) { return *group.state_; }
LOCKSTEP_INLINE Group make_group(std::shared_ptr<GroupState> state) { return Group(std::move(state)); }

}  // namespace detail
}  // namespace lockstep
