#pragma once

// A released path, kept for the programs that include it.
#include <lockstep/comm/group.hpp>
#include <lockstep/data/data_source.hpp>
#include <lockstep/data/fetch.hpp>
#include <lockstep/data/positions.hpp>
#include <lockstep/plan/permutation.hpp>
#include <lockstep/plan/shards.hpp>
