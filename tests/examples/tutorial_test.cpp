#include "examples/output.hpp"
#include "support/errors.hpp"
#include "support/process.hpp"

namespace tutorial_test {
using namespace support;

std::string weights_in(const std::string& output) {
  REQUIRE_THAT(output, Says({"weights "}));
  return output.substr(output.rfind("weights "), 24);
}

TEST_CASE("the tutorial's job learns as its plain program does, stops, resumes and takes a new rate",
          "[examples]") {
  CHECK(number_after("loss ", run_ok({example("tutorial_plain")})) < 0.05);
  const auto whole = run_ok({example("tutorial")});
  CHECK(number_after("epoch 4: validation loss ", whole) < 0.05);

  for (const bool lower_rate : {false, true}) {
    const TempDir folder;
    const Arguments job{example("tutorial"), "--checkpoint-dir", folder.path()};
    run_ok(job + Arguments{"--nproc", "2", "--stop-after", "100"});
    const auto resumed = run_ok(
        job + (lower_rate ? Arguments{"--lr", "1e-3", "--allow-change", "lr"} : Arguments{"--nproc", "3"}));
    CHECK_THAT(resumed, Says({"resumed after step 100"}));
    CHECK((weights_in(resumed) != weights_in(whole)) == lower_rate);
  }
}

}  // namespace tutorial_test
