#pragma once

#include <lockstep/comm/channel.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/train/metrics.hpp>
#include <lockstep/train/number.hpp>

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace lockstep::detail {

/// What an entry's value is.
enum class Form { total, weighted_sum, weighted_mean };

/// The one small exchange of an update. It totals losses and metrics in the order of their micro-batches,
/// whichever rank had them, and ORs the ranks' flags.
///
/// Each rank sends a row of doubles: a header, the flags and room for its entries. When a name is new or
/// the room too small, the ranks settle that and send again, which happens in a run's first steps only.
class Tally {
 public:
  struct Total {
    double sum = 0;
    double weight = 0;
    bool weighted = false;

    double value() const { return weighted ? sum / weight : sum; }
  };
  struct Result {
    std::map<std::string, Total, std::less<>> totals;
    std::vector<bool> flags;
    double passenger = 0;

    Metrics metrics() const {
      Metrics::Values values;
      for (const auto& [name, total] : totals) values.emplace(name, total.value());
      return Metrics(std::move(values));
    }
  };

  /// Only an update may use the step's channel: at other times some ranks have buckets in flight on it.
  enum class Route { step_channel, group };

  Tally(Group group, Route route) : group_(std::move(group)), route_(route) {}

  bool empty() const { return entries_.empty(); }
  void clear() { entries_.clear(); }

  void add(std::string_view name, std::int64_t micro_batch, Form form, Number value, Number weight) {
    require_weight(weight.value());
    entries_.push_back({std::string(name), micro_batch, form, std::move(value), std::move(weight)});
  }

  /// Collective. `occasion` tells exchanges apart, and must be equal on all ranks.
  void start(std::int64_t occasion, std::vector<bool> flags = {}) {
    occasion_ = occasion;
    flags_ = std::move(flags);
    send();
  }

  /// Collective, and the only place where the host waits for the device. `passenger`, a double on the
  /// device, comes to the host in the same copy.
  Result finish(const at::Tensor& passenger = {}) {
    Result result;
    auto rows = receive(passenger, result.passenger);
    if (make_room(rows)) {
      send();
      rows = receive(passenger, result.passenger);
    }
    result.flags = merge_flags(rows);
    result.totals = add_up(rows);
    entries_.clear();
    return result;
  }

 private:
  enum Header { occasion_at, entries_at, new_names_at, header_size };
  enum Cell { name_at, micro_batch_at, form_at, value_at, weight_at, cell_size };
  static constexpr std::size_t flags_per_double = 48;
  using Rows = std::vector<std::span<const double>>;

  struct Entry {
    std::string name;
    std::int64_t micro_batch;
    Form form;
    Number value;
    Number weight;
  };

  static void require_weight(double weight) {
    require(weight >= 0 && std::isfinite(weight),
            "a weight is {}; give a count of samples or tokens, 0 or more", weight);
  }

  std::int64_t cells_at() const { return header_size + divide_up(std::ssize(flags_), flags_per_double); }
  std::int64_t row_size() const { return cells_at() + room_ * cell_size; }

  void send() {
    const auto device = group_.device();
    auto row = at::empty(row_size(), at::TensorOptions(at::kDouble).pinned_memory(!device.is_cpu()));
    auto* data = row.mutable_data_ptr<double>();
    std::fill_n(data, row_size(), 0.0);
    data[occasion_at] = static_cast<double>(occasion_);
    data[entries_at] = static_cast<double>(entries_.size());
    for (std::size_t flag = 0; flag < flags_.size(); ++flag) {
      if (flags_[flag])
        data[header_size + flag / flags_per_double] += static_cast<double>(1ULL << flag % flags_per_double);
    }

    std::vector<std::pair<std::int64_t, at::Tensor>> on_device;
    for (std::int64_t index = 0; index < std::ssize(entries_); ++index) {
      const auto& entry = entries_[index];
      const auto name = std::ranges::find(names_, entry.name);
      if (name == names_.end()) data[new_names_at] = 1;
      if (index >= room_) continue;
      const auto cell = cells_at() + index * cell_size;
      data[cell + name_at] = static_cast<double>(name - names_.begin());
      data[cell + micro_batch_at] = static_cast<double>(entry.micro_batch);
      data[cell + form_at] = static_cast<int>(entry.form);
      for (const auto& [at, number] : {std::pair{value_at, &entry.value}, {weight_at, &entry.weight}}) {
        data[cell + at] = number->value();
        if (number->on_device().defined()) on_device.emplace_back(cell + at, number->on_device());
      }
    }
    sent_ = device.is_cpu() ? row : row.to(device, at::kDouble, /*non_blocking=*/true);
    for (const auto& [at, value] : on_device) sent_[at].copy_(value);

    if (group_.size() == 1) {
      received_ = sent_;
    } else if (route_ == Route::group) {
      received_ = group_.all_gather(sent_);
    } else {
      received_ = sent_.new_empty(row_size() * group_.size());
      pending_ = step_channel(group_).all_gather(received_, sent_);
    }
  }

  Rows receive(const at::Tensor& passenger, double& passenger_value) {
    pending_.wait();
    if (!received_.is_cpu()) {
      received_ = (passenger.defined() ? at::cat({received_, passenger.view(1)}) : received_).cpu();
      passenger_value = received_.const_data_ptr<double>()[received_.numel() - 1];
    } else if (passenger.defined()) {
      passenger_value = *passenger.const_data_ptr<double>();
    }
    Rows rows;
    for (int rank = 0; rank < group_.size(); ++rank) {
      rows.emplace_back(received_.const_data_ptr<double>() + rank * row_size(), row_size());
      require<GroupError>(rows[rank][occasion_at] == rows[0][occasion_at],
                          "rank 0 and rank {} are not at the same update; every rank must make the same "
                          "calls of update() in the same order",
                          rank);
    }
    return rows;
  }

  /// True if the rows were incomplete.
  bool make_room(const Rows& rows) {
    const auto old_room = room_;
    bool new_names = false;
    for (const auto& row : rows) {
      room_ = std::max(room_, static_cast<std::int64_t>(row[entries_at]));
      new_names |= row[new_names_at] != 0;
    }
    if (new_names) learn_names();
    return new_names || room_ != old_room;
  }

  void learn_names() {
    std::set<std::string> unknown;
    for (const auto& entry : entries_) unknown.insert(entry.name);
    for (const auto& name : names_) unknown.erase(name);
    const auto rounds = group_.all_reduce(std::ssize(unknown), Reduce::max);
    auto next = unknown.begin();
    for (std::int64_t round = 0; round < rounds; ++round) {
      for (auto& name : group_.all_gather(next == unknown.end() ? std::string() : *next++)) {
        if (std::ranges::find(names_, name) == names_.end()) names_.push_back(std::move(name));
      }
    }
  }

  std::vector<bool> merge_flags(const Rows& rows) const {
    std::vector<bool> flags(flags_.size());
    for (std::size_t first = 0; first < flags.size(); first += flags_per_double) {
      std::uint64_t word = 0;
      for (const auto& row : rows)
        word |= static_cast<std::uint64_t>(row[header_size + first / flags_per_double]);
      for (auto flag = first; word != 0; ++flag, word >>= 1) flags[flag] = (word & 1) != 0;
    }
    return flags;
  }

  std::map<std::string, Total, std::less<>> add_up(const Rows& rows) const {
    std::vector<const double*> cells;
    for (const auto& row : rows) {
      const auto count = static_cast<std::int64_t>(row[entries_at]);
      for (std::int64_t index = 0; index < count; ++index)
        cells.push_back(&row[cells_at() + index * cell_size]);
    }
    std::ranges::stable_sort(cells, {}, [](const double* cell) { return cell[micro_batch_at]; });

    std::map<std::string, Total, std::less<>> totals;
    for (const double* cell : cells) {
      const auto& name = names_[static_cast<std::size_t>(cell[name_at])];
      const auto form = static_cast<Form>(static_cast<int>(cell[form_at]));
      const bool weighted = form != Form::total;
      auto& total = totals.try_emplace(name, Total{.weighted = weighted}).first->second;
      require<UsageError>(total.weighted == weighted,
                          "\"{}\" was added both as a sum and as a mean; use two names", name);
      require_weight(cell[weight_at]);
      // The mean of nothing is often NaN.
      if (weighted && cell[weight_at] == 0) continue;
      total.sum += form == Form::weighted_mean ? cell[value_at] * cell[weight_at] : cell[value_at];
      total.weight += cell[weight_at];
    }
    return totals;
  }

  Group group_;
  Route route_;
  std::vector<Entry> entries_;
  std::vector<std::string> names_;  ///< Equal on all ranks, as is `room_`.
  std::int64_t room_ = 0;

  std::int64_t occasion_ = 0;
  std::vector<bool> flags_;
  at::Tensor sent_;
  at::Tensor received_;
  Pending pending_;
};

}  // namespace lockstep::detail
