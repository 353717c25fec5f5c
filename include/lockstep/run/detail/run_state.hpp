#pragma once

#include <lockstep/data/detail/contents.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/train/detail/totals.hpp>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// What the steps of one epoch have added up to.
struct EpochSums {
  std::int64_t epoch = 0;
  Total loss{.weighted = true};
  MetricTotals metrics{};

  void add_step(std::int64_t step_epoch, const Total& step_loss, const MetricTotals& step_metrics) {
    if (step_epoch != epoch) *this = {.epoch = step_epoch};
    loss.add(step_loss);
    add_totals(metrics, step_metrics);
  }

  void fields(auto&& field) {
    field("epoch", epoch);
    field("loss", loss);
    // A list, since a metric's name may hold bytes that a map's key may not.
    std::vector<std::pair<std::string, Total>> list(metrics.begin(), metrics.end());
    field("metrics", list);
    metrics = {list.begin(), list.end()};
  }
};

/// How far a run has come: a few numbers, and nothing per rank.
struct RunState {
  int version = 5;
  Progress progress{};
  std::int64_t tokens = 0;
  /// The length in force when the user finished the run early, else empty. Another length reopens it.
  std::string finished_at_length{};
  /// Where the batch or the data last changed. What is left of the run is planned from there.
  Progress replanned_at{};
  std::int64_t tokens_at_replanning = 0;
  std::int64_t idle_steps = 0;  ///< Steps in a row that added nothing to the run's length.
  bool skip_requested = false;  ///< True if a skip was asked for after the last update.
  /// True once a step's tokens have differed from its samples. Until then, reports leave tokens out.
  bool counts_tokens = false;
  DataContents data{};  ///< As the program gave them at its start.
  /// The latest step that was reported, by which the run knows its logs.
  std::int64_t last_step = 0;
  double last_lr = 0;
  double last_loss = 0;
  bool is_branch = false;  ///< True if its logs began where it left another run.
  EpochSums epoch_sums{};

  void fields(auto&& field) {
    field("version", version);
    field("progress", progress);
    field("tokens", tokens);
    field("finished_at_length", finished_at_length);
    field("replanned_at", replanned_at);
    field("tokens_at_replanning", tokens_at_replanning);
    field("idle_steps", idle_steps);
    field("skip_requested", skip_requested);
    field("counts_tokens", counts_tokens);
    field("data", data);
    field("last_step", last_step);
    field("last_lr", last_lr);
    field("last_loss", last_loss);
    field("is_branch", is_branch);
    field("epoch_sums", epoch_sums);
  }
};

}  // namespace lockstep::detail
