#pragma once

// A released path, kept for the programs that include it.
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/plan/shards.hpp>
