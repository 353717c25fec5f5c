#pragma once

namespace lockstep {

enum class Reduce { sum, min, max };

}  // namespace lockstep
