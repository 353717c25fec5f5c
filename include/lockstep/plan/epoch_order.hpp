#pragma once

// A released path, kept for the programs that include it.
#include <lockstep/plan/order.hpp>
#include <lockstep/plan/permutation.hpp>
