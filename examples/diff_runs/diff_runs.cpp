// Where do two runs part? Takes the files that their `fingerprints` options named.
#include <lockstep/core/error.hpp>
#include <lockstep/report/diff_runs.hpp>

#include <fmt/format.h>

int main(int argc, char** argv) {
  if (argc != 3) {
    fmt::print(stderr,
               "usage: diff_runs FIRST SECOND\nCompares two files of fingerprints. The status is 0 if they "
               "agree.\n");
    return 2;
  }
  try {
    const auto [equal_steps, difference] = lockstep::diff_runs(argv[1], argv[2]);
    fmt::print("{}\n", difference
                           ? difference->text
                           : fmt::format("the runs agree in the {} steps that both have", equal_steps));
    return difference ? 1 : 0;
  } catch (const lockstep::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
