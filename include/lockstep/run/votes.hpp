#pragma once

// A released path, kept for the programs that include it.
#include <lockstep/run/ending.hpp>
#include <lockstep/run/options.hpp>
