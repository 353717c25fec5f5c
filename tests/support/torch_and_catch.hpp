// Every test that uses LibTorch begins with this header.
#pragma once

#include <fmt/format.h>
#include <torch/torch.h>

// LibTorch's logging macro would hide Catch2's.
#undef CHECK

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <catch2/matchers/catch_matchers_templated.hpp>
#include <nlohmann/json.hpp>

#include <filesystem>
#include <fstream>
#include <ranges>
#include <thread>
