#include <lockstep/train/loss_scaler.hpp>

#include <catch2/catch_test_macros.hpp>

#include <string_view>
#include <vector>

#include "support/errors.hpp"

namespace loss_scaler_test {
using namespace lockstep;
using support::Says;

/// The scale after each step of a pattern, in which 'x' is an overflow.
std::vector<double> scales(LossScaler& scaler, std::string_view pattern) {
  std::vector<double> after;
  for (const char step : pattern) {
    scaler.update(step == 'x');
    after.push_back(scaler.scale());
  }
  return after;
}

TEST_CASE("the loss scale backs off at once, and grows after an unbroken interval", "[train]") {
  LossScaler scaler({.initial_scale = 8, .growth_interval = 3});
  CHECK(scales(scaler, "..x......") == std::vector<double>{8, 8, 4, 4, 4, 8, 8, 8, 16});
}

TEST_CASE("the loss scale stops at its floor, and an overflow there is an error", "[train]") {
  LossScaler scaler({.initial_scale = 1, .min_scale = 0.3});
  CHECK(scales(scaler, "xx.") == std::vector<double>{0.5, 0.3F, 0.3F});
  const auto before = scaler.state();
  CHECK_THROWS_MATCHES(scaler.update(true), NumericError, Says({"0.3", "learning rate", "min_scale"}));
  CHECK(scaler.state() == before);
}

TEST_CASE("the loss scale never leaves the range of a float", "[train]") {
  LossScaler scaler({.initial_scale = 0x1p126, .growth_interval = 1});
  CHECK(scales(scaler, "...") == std::vector<double>(3, 0x1p127));
}

TEST_CASE("a loss scaler restored at any step continues alike", "[train]") {
  const LossScalerOptions options{.initial_scale = 1000, .growth_factor = 1.1, .growth_interval = 3};
  const std::string_view pattern = "....x.....xx....";
  for (std::size_t done = 0; done <= pattern.size(); ++done) {
    LossScaler unbroken(options), resumed(options);
    scales(unbroken, pattern.substr(0, done));
    resumed.restore(unbroken.state());
    CHECK(scales(resumed, pattern.substr(done)) == scales(unbroken, pattern.substr(done)));
  }
}

TEST_CASE("a loss scaler refuses options and states that cannot work", "[train]") {
  for (const double scale : {0.0, -1.0, 1e39, 1e-60, std::nan("")}) {
    CHECK_THROWS_MATCHES(LossScaler({.initial_scale = scale}), OptionError, Says({"initial_scale is"}));
  }
  CHECK_THROWS_MATCHES(LossScaler({.growth_factor = 1}), OptionError, Says({"growth_factor is 1"}));
  CHECK_THROWS_MATCHES(LossScaler({.backoff_factor = 1}), OptionError, Says({"backoff_factor is 1"}));
  CHECK_THROWS_MATCHES(LossScaler({.growth_interval = -1}), OptionError, Says({"growth_interval is -1"}));
  CHECK_THROWS_MATCHES(LossScaler({.initial_scale = 0.5}), OptionError, Says({"min_scale is 1", "0.5"}));
  CHECK_THROWS_MATCHES(LossScaler().restore({.scale = HUGE_VAL}), OptionError, Says({"inf"}));
  CHECK_THROWS_MATCHES(LossScaler().restore({.version = 2, .scale = 1}), OptionError, Says({"version 2"}));
}

}  // namespace loss_scaler_test
