#pragma once

// A released path, kept for the programs that include it.
#include <lockstep/data/collate.hpp>
#include <lockstep/data/dataset.hpp>
#include <lockstep/data/loader_options.hpp>
#include <lockstep/plan/source.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/random/seed.hpp>
