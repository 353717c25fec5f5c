#pragma once

// A released path, kept for the programs that include it.
#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>
