#pragma once

#include <lockstep/plan/mixture.hpp>
#include <lockstep/plan/sample_weights.hpp>

#include <variant>

namespace lockstep {

/// How often each sample comes. By default, once an epoch. Otherwise an epoch is as many draws as the dataset
/// has samples.
using Sampling = std::variant<std::monostate, Mixture, SampleWeights>;

}  // namespace lockstep
