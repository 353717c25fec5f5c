#pragma once

#include <lockstep/train/detail/totals.hpp>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Any rank may make a request, and the next update passes it to all.
struct Requests {
  bool skip = false;
  bool stop = false;
  bool interrupt = false;
  bool save = false;
};

/// What a pass has done on a rank, which all must know.
struct PassNews {
  bool had_backward = false;
  bool backward_failed = false;
  bool changed_new_buffers = false;  ///< Ones that no earlier pass has changed.
  bool changed_parameters = false;
};

/// What a rank tells the others in an update, besides its gradients.
struct ControlMessage {
  std::int64_t step = 0;    ///< The step's number, which must be equal on all ranks.
  std::int64_t update = 0;  ///< The step's earlier updates. Must be equal too.
  std::int64_t pass = 0;
  std::uint32_t trainable = 0;  ///< A checksum of which parameters are not frozen. Must be equal too.
  std::uint32_t options = 0;    ///< A checksum of the optimizers' options. Must be equal too.
  std::uint32_t own_state = 0;  ///< A checksum of state that may differ, or 0 if it is unknown.
  Requests requests{};
  PassNews news{};
  /// Sets of parameters, as flags. The parameters in the first set have a gradient, whatever the weights are.
  std::vector<std::vector<bool>> used_sets{};
  std::vector<Term> losses{};
  std::vector<MetricTerm> metrics{};
};

/// The messages of all ranks combined: a flag is set if any rank set it. The same on every rank.
struct ControlTotals {
  Requests requests{};
  PassNews news{};
  std::vector<bool> used_parameters{};
  bool passes_differ = false;
  std::optional<bool> own_states_differ{};  ///< Set if all ranks know theirs.
  Total loss{.weighted = true};
  std::vector<std::pair<std::int64_t, double>>
      losses{};  ///< Each micro-batch's loss as given, unless its weight is 0.
  MetricTotals metrics{};
  double squared_grad_norm = 0;
};

}  // namespace lockstep::detail
