#pragma once

#include <lockstep/data/dataset.hpp>
#include <lockstep/plan/source.hpp>

namespace lockstep {

/// What a run, a loader or an evaluation takes its samples from.
template <class T>
concept DataSource = Dataset<T> || StreamSource<T>;

}  // namespace lockstep
