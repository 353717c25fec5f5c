#include <lockstep/plan/sampling.hpp>

#include "parity/vectors.hpp"

namespace parity {

TEST_CASE("a mixture has Grain's proportions, to within each one's rounding", "[parity]") {
  const auto cases =
      Json::parse(support::read_file(support::source_path("tests/parity/grain_mixtures.json"))).at("cases");
  REQUIRE(!cases.empty());
  for (const auto& inputs : cases) {
    const auto& expected = inputs.at("expected");
    std::vector<lockstep::MixtureSource> sources;
    for (const double weight : inputs.at("weights"))
      sources.push_back({std::to_string(sources.size()), 10, weight});
    const lockstep::Mixture mixture(sources);
    for (std::size_t point = 0; point < expected.size(); ++point) {
      const std::int64_t samples = inputs.at("samples")[point];
      const auto ours = mixture.counts(samples);
      // Grain rounds weights to hundredths of the smallest, so that 0.7 : 0.3 drifts towards 233 : 100.
      const auto drift = samples / 2000;
      for (std::size_t source = 0; source < ours.size(); ++source)
        CHECK(std::abs(ours[source] - expected[point][source].get<std::int64_t>()) <= 2 + drift);
    }
  }
}

}  // namespace parity
