#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/data/batch_options.hpp>
#include <lockstep/detail/order/step_share.hpp>
#include <lockstep/detail/step/control_message.hpp>
#include <lockstep/train/evaluation_options.hpp>
#include <lockstep/train/evaluation_result.hpp>
#include <lockstep/train/model_ref.hpp>
#include <lockstep/train/number.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace lockstep::detail {

class EvaluationScope;
class GatheredRows;

/// An Evaluation, whatever the type of its batches. It goes in rounds, each of which gives a rank one batch
/// at most.
class EvaluationPass {
 public:
  EvaluationPass(Group group, std::vector<ModelRef> models, const EvaluationOptions& options);
  ~EvaluationPass();
  BatchOptions batch_options() const;
  void begin();

  /// Calls `read` for each round, and `load(k)` for this rank's k-th batch in it. False after the last batch.
  bool next_batch(c10::function_ref<std::optional<StepShare>()> read,
                  c10::function_ref<void(std::int64_t)> load);

  void leave() noexcept;
  void add_metric(std::string_view name, Aggregation aggregation, const Number& value, const Number& weight);
  void gather(std::string_view name, const at::Tensor& rows);

  /// Collective.
  EvaluationResult finish();

 private:
  std::int64_t current_batch() const;
  bool next_round(c10::function_ref<std::optional<StepShare>()> read);

  Group group_;
  std::vector<ModelRef> models_;
  EvaluationOptions options_;
  std::vector<MetricTerm> metrics_;
  std::unique_ptr<GatheredRows> rows_;
  std::unique_ptr<EvaluationScope> scope_;

  bool begun_ = false;
  bool complete_ = false;
  std::optional<StepShare> round_;
  std::int64_t first_batch_ = 0;  ///< Of this round, counted over all ranks.
  std::int64_t evaluated_ =
      0;                      ///< Batches of all ranks, up to the end of this round. Only for `max_batches`.
  std::int64_t wanted_ = 0;   ///< How many of this rank's batches in the round are evaluated.
  std::int64_t taken_ = 0;    ///< Of those.
  std::int64_t samples_ = 0;  ///< That this rank evaluates.
  std::optional<std::int64_t> batch_;  ///< The one that the loop has, counted over all ranks.
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/evaluation_pass_inl.hpp>
#endif
