#pragma once

// A released path, kept for the programs that include it.
#include <lockstep/comm/group.hpp>
#include <lockstep/train/reduction_options.hpp>
