#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Combines the ranks' control messages with one all-gather. Terms are added in the order of their
/// micro-batches, whichever rank had them.
///
/// Each rank sends a row of doubles: a header, `set_capacity_` sets with a bit for each parameter, and
/// `capacity_` terms. If some rank has more than that, or a metric with a new name, the ranks agree on all
/// three and send again.
class ControlCollective {
 public:
  /// Only an update may use the step channel: at other times some ranks have buckets pending on it.
  enum class Via { step_channel, host };

  ControlCollective(Group group, Via via) : group_(std::move(group)), via_(via) {}

  /// Collective.
  void start(ControlMessage message) {
    message_ = std::move(message);
    send();
  }

  /// Collective, and the only point of an update at which the host waits for the device. `squared_grad_norm`,
  /// a double on the device, comes to the host in the same copy.
  ControlTotals finish(const at::Tensor& squared_grad_norm = {}) {
    ControlTotals totals;
    auto rows = receive(squared_grad_norm, totals);
    if (grow_to_fit(rows)) {
      send();
      rows = receive(squared_grad_norm, totals);
    }
    totals.requests = {any(rows, skip_at), any(rows, stop_at), any(rows, interrupt_at), any(rows, save_at)};
    totals.news = {any(rows, had_backward_at), any(rows, backward_failed_at), any(rows, new_buffers_at),
                   any(rows, parameters_at)};
    const auto own_state = [](const auto& row) { return row[own_state_at]; };
    if (std::ranges::count(rows, 0, own_state) == 0)
      totals.own_states_differ = std::ranges::count(rows, own_state(rows[0]), own_state) != std::ssize(rows);
    totals.used_parameters = merge_used_parameters(rows);
    add_terms(rows, totals);
    return totals;
  }

 private:
  enum Header {
    step_at,
    update_at,
    pass_at,
    trainable_at,
    options_at,
    own_state_at,
    terms_at,
    sets_at,
    new_names_at,
    skip_at,
    stop_at,
    interrupt_at,
    save_at,
    had_backward_at,
    backward_failed_at,
    new_buffers_at,
    parameters_at,
    header_size
  };
  enum Cell { name_at, micro_batch_at, aggregation_at, value_at, weight_at, used_set_at, cell_size };
  static constexpr std::int64_t loss_id = -1;
  static constexpr std::size_t bits_per_double = 48;
  using Rows = std::vector<std::span<const double>>;
  /// Values that are still on the device, with their offsets in the row.
  using DeviceValues = std::vector<std::pair<std::int64_t, at::Tensor>>;

  static bool any(const Rows& rows, Header field) {
    return std::ranges::any_of(rows, [&](const auto& row) { return row[field] != 0; });
  }

  std::size_t parameter_count() const {
    return message_.used_sets.empty() ? 0 : message_.used_sets[0].size();
  }
  std::int64_t set_offset(std::int64_t set) const {
    return header_size + set * divide_up(static_cast<std::int64_t>(parameter_count()), bits_per_double);
  }
  std::int64_t cell_offset(std::int64_t term) const { return set_offset(set_capacity_) + term * cell_size; }
  std::int64_t row_size() const { return cell_offset(capacity_); }

  DeviceValues encode(double* row) const {
    std::fill_n(row, row_size(), 0.0);
    row[step_at] = static_cast<double>(message_.step);
    row[update_at] = static_cast<double>(message_.update);
    row[pass_at] = static_cast<double>(message_.pass);
    row[trainable_at] = message_.trainable;
    row[terms_at] = static_cast<double>(message_.losses.size() + message_.metrics.size());
    row[skip_at] = message_.requests.skip;
    row[stop_at] = message_.requests.stop;
    row[interrupt_at] = message_.requests.interrupt;
    row[save_at] = message_.requests.save;
    row[options_at] = message_.options;
    row[own_state_at] = message_.own_state;
    row[had_backward_at] = message_.news.had_backward;
    row[backward_failed_at] = message_.news.backward_failed;
    row[new_buffers_at] = message_.news.changed_new_buffers;
    row[parameters_at] = message_.news.changed_parameters;
    row[sets_at] = static_cast<double>(message_.used_sets.size());
    for (std::int64_t set = 0; set < std::min(set_capacity_, std::ssize(message_.used_sets)); ++set) {
      double* words = row + set_offset(set);
      for (std::size_t bit = 0; bit < parameter_count(); ++bit) {
        if (message_.used_sets[set][bit])
          words[bit / bits_per_double] += static_cast<double>(1ULL << bit % bits_per_double);
      }
    }

    DeviceValues on_device;
    std::int64_t written = 0;
    const auto write = [&](std::int64_t id, const Term& term) {
      if (written == capacity_) return;
      const auto cell = cell_offset(written++);
      row[cell + name_at] = static_cast<double>(id);
      row[cell + micro_batch_at] = static_cast<double>(term.micro_batch);
      row[cell + aggregation_at] = static_cast<int>(term.aggregation);
      row[cell + used_set_at] = static_cast<double>(term.used_set);
      for (const auto& [at, number] : {std::pair{value_at, &term.value}, {weight_at, &term.weight}}) {
        row[cell + at] = number->value();
        if (number->on_device().defined()) on_device.emplace_back(cell + at, number->on_device());
      }
    };
    for (const auto& term : message_.losses) write(loss_id, term);
    for (const auto& [name, term] : message_.metrics) {
      if (const auto known = ids_.find(name); known != ids_.end()) {
        write(known->second, term);
      } else {
        row[new_names_at] = 1;
      }
    }
    return on_device;
  }

  void send() {
    const auto device = group_.device();
    const auto row = at::empty(row_size(), at::TensorOptions(at::kDouble).pinned_memory(!device.is_cpu()));
    const auto on_device = encode(row.mutable_data_ptr<double>());
    sent_ = device.is_cpu() ? row : row.to(device, at::kDouble, /*non_blocking=*/true);
    std::vector<at::Tensor> cells, values;
    for (const auto& [at, value] : on_device) {
      cells.push_back(sent_[at]);
      values.push_back(value);
    }
    copy_all(cells, values);

    if (group_.size() == 1) {
      received_ = sent_;
    } else if (via_ == Via::host) {
      received_ = group_.all_gather(sent_.cpu());
    } else {
      received_ = sent_.new_empty(row_size() * group_.size());
      pending_ = step_channel(group_).all_gather(received_, sent_);
    }
  }

  Rows receive(const at::Tensor& squared_grad_norm, ControlTotals& totals) {
    pending_.wait();
    if (!squared_grad_norm.defined()) {
      received_ = received_.cpu();
    } else if (received_.is_cpu()) {
      totals.squared_grad_norm = *squared_grad_norm.const_data_ptr<double>();
    } else {
      received_ = at::cat({received_, squared_grad_norm.view(1)}).cpu();
      totals.squared_grad_norm = received_.const_data_ptr<double>()[received_.numel() - 1];
    }
    if (group_.size() > 1 && step_channel(group_).is_nccl()) step_channel(group_).require_sound();
    Rows rows;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const auto row = rows.emplace_back(received_.const_data_ptr<double>() + rank * row_size(), row_size());
      require<GroupError>(row[step_at] == rows[0][step_at] && row[update_at] == rows[0][update_at],
                          "rank 0 and rank {} are not at the same update, but at update {} of step {} and "
                          "update {} of step {}; every rank must make the same calls in the same order",
                          rank, rows[0][update_at] + 1, rows[0][step_at], row[update_at] + 1, row[step_at]);
      require<GroupError>(row[trainable_at] == rows[0][trainable_at],
                          "rank 0 and rank {} have different parameters frozen in step {}; freeze and thaw "
                          "on all ranks, outside the loop over the micro-batches",
                          rank, row[step_at]);
      state_of(group_).replicas_differ |= row[options_at] != rows[0][options_at];
      require<GroupError>(row[options_at] == rows[0][options_at],
                          "rank 0 and rank {} have different rates or other optimizer options in step {}; "
                          "give all ranks the same",
                          rank, row[step_at]);
      totals.passes_differ |= row[pass_at] != rows[0][pass_at];
    }
    return rows;
  }

  /// True if the rows were incomplete.
  bool grow_to_fit(const Rows& rows) {
    const auto old_capacities = std::pair(capacity_, set_capacity_);
    for (const auto& row : rows) {
      capacity_ = std::max(capacity_, static_cast<std::int64_t>(row[terms_at]));
      set_capacity_ = std::max(set_capacity_, static_cast<std::int64_t>(row[sets_at]));
    }
    const bool new_names = any(rows, new_names_at);
    if (new_names) share_new_names();
    return new_names || std::pair(capacity_, set_capacity_) != old_capacities;
  }

  void share_new_names() {
    std::vector<std::string> unknown;
    std::set<std::string_view> seen;
    for (const auto& metric : message_.metrics) {
      if (!ids_.contains(metric.name) && seen.insert(metric.name).second) unknown.push_back(metric.name);
    }
    for (const auto& names : all_gather_encoded(group_, unknown)) {
      for (const auto& name : names) {
        if (ids_.try_emplace(name, std::ssize(names_)).second) names_.push_back(name);
      }
    }
  }

  std::vector<bool> merge_used_parameters(const Rows& rows) const {
    std::set<const double*> sets;
    for (const auto& row : rows) {
      sets.insert(row.data() + set_offset(0));
      for (std::int64_t term = 0; term < static_cast<std::int64_t>(row[terms_at]); ++term) {
        const double* cell = &row[cell_offset(term)];
        if (cell[weight_at] != 0)
          sets.insert(row.data() + set_offset(static_cast<std::int64_t>(cell[used_set_at])));
      }
    }
    std::vector<bool> used(parameter_count());
    for (std::size_t first = 0; first < used.size(); first += bits_per_double) {
      std::uint64_t word = 0;
      for (const double* words : sets) word |= static_cast<std::uint64_t>(words[first / bits_per_double]);
      for (auto bit = first; word != 0; ++bit, word >>= 1) used[bit] = (word & 1) != 0;
    }
    return used;
  }

  void add_terms(const Rows& rows, ControlTotals& totals) const {
    std::vector<const double*> cells;
    for (const auto& row : rows) {
      const auto count = static_cast<std::int64_t>(row[terms_at]);
      for (std::int64_t term = 0; term < count; ++term) cells.push_back(&row[cell_offset(term)]);
    }
    std::ranges::stable_sort(cells, {}, [](const double* cell) { return cell[micro_batch_at]; });

    std::map<std::int64_t, Total> metrics;
    for (const double* cell : cells) {
      const auto id = static_cast<std::int64_t>(cell[name_at]);
      const auto aggregation = static_cast<Aggregation>(static_cast<int>(cell[aggregation_at]));
      const bool weighted = aggregation != Aggregation::sum;
      auto& total =
          id == loss_id ? totals.loss : metrics.try_emplace(id, Total{.weighted = weighted}).first->second;
      if (total.weighted != weighted) {
        fail<UsageError>("\"{}\" was added both as a sum and as a mean; use two names", names_[id]);
      }
      require_weight(cell[weight_at]);
      // The mean of nothing is often NaN.
      if (weighted && cell[weight_at] == 0) continue;
      if (id == loss_id)
        totals.losses.emplace_back(static_cast<std::int64_t>(cell[micro_batch_at]), cell[value_at]);
      total.sum +=
          aggregation == Aggregation::weighted_mean ? cell[value_at] * cell[weight_at] : cell[value_at];
      total.weight += cell[weight_at];
    }
    for (const auto& [id, total] : metrics) totals.metrics.emplace(names_[id], total);
  }

  Group group_;
  Via via_;
  // The names and capacities are equal on all ranks.
  std::vector<std::string> names_;
  std::map<std::string, std::int64_t> ids_;
  std::int64_t capacity_ = 0;
  std::int64_t set_capacity_ = 1;

  ControlMessage message_;
  at::Tensor sent_;
  at::Tensor received_;
  Pending pending_;
};

}  // namespace lockstep::detail
