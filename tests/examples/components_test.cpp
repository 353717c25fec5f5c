#include <regex>
#include <set>

#include "support/errors.hpp"
#include "support/process.hpp"

namespace components_test {
using support::Says;

TEST_CASE("the components example learns, to the same weights on any number of processes", "[examples]") {
  std::set<std::string> digests;
  for (const std::string ranks : {"1", "2", "3"}) {
    const auto output = support::run_ok({support::example("components"), ranks});
    std::smatch end;
    REQUIRE(
        std::regex_search(output, end, std::regex(R"(epoch 8: .* error (\S+)\n(\d) ranks: weights (\w+))")));
    CHECK(std::stod(end[1]) < 0.02);
    CHECK(end[2] == ranks);
    digests.insert(end[3]);
  }
  CHECK(digests.size() == 1);
}

TEST_CASE("the torch_loader example resumes bit for bit under LibTorch's loader", "[examples][extra]") {
  CHECK_THAT(support::run_ok({support::example("torch_loader")}), Says({"epoch 4", "the same, bit for bit"}));
}

TEST_CASE("the plan example describes a run from the training flags", "[examples]") {
  const auto plan = support::example("plan");
  CHECK_THAT(
      support::run_ok({plan, "--dataset-size", "1000", "--steps", "400", "--batch", "8", "--rampup",
                       "4:2:500", "--micro-batch", "2", "--nproc", "2", "--seed", "1", "--full-determinism"}),
      Says({"400 steps", "1-63", "64-105", "peaks at 0.005 after 20 updates", "Global batch"}));
  const auto refused = support::run({plan, "--steps", "9", "--batch", "100", "--rampup", "32:16:1000"});
  CHECK(refused.status == 1);
  CHECK_THAT(refused.output, Says({"96 or 112"}));
}

TEST_CASE("the plan example knows every flag that the training examples share", "[examples][extra]") {
  const auto help = support::run_ok({support::example("gan"), "--help"});
  const std::regex flag(R"(\n +(--[a-z-]+))");
  int flags = 0;
  for (std::sregex_iterator match(help.begin(), help.end(), flag), end; match != end; ++match, ++flags) {
    const auto output = support::run({support::example("plan"), "--steps", "1", (*match)[1].str()}).output;
    CHECK_THAT(output, !Says({"not expected"}));
  }
  CHECK(flags > 20);
  CHECK_THAT(support::run({support::example("plan"), "--no-such-flag"}).output, Says({"not expected"}));
}

}  // namespace components_test
