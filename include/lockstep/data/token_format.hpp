#pragma once

// A released path, kept for the programs that include it.
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/raw_tokens.hpp>
