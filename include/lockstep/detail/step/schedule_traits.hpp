#pragma once

#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/plateau.hpp>

#include <torch/optim/schedulers/lr_scheduler.h>

#include <concepts>
#include <cstdint>
#include <type_traits>
#include <vector>

namespace lockstep::detail {

template <class S>
concept BuiltInSchedule = std::same_as<S, LrSchedule> || std::same_as<S, PlateauSchedule>;

template <class S>
concept TorchSchedule =
    std::derived_from<std::remove_reference_t<std::unwrap_reference_t<S>>, torch::optim::LRScheduler>;

template <class S>
concept CountSchedule = std::is_invocable_r_v<double, S&, std::int64_t>;

template <class S>
concept WorkSchedule = std::is_invocable_r_v<double, S&, const AppliedWork&>;

/// A `Group`, or whatever stands for one in a program with collectives of its own.
template <class Ranks>
concept GathersNumbers = requires(const Ranks& group, double value) {
  { group.all_gather(value) } -> std::convertible_to<std::vector<double>>;
};

}  // namespace lockstep::detail
