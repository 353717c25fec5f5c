#include <lockstep/core/detail/resume_changes.hpp>

#include <catch2/generators/catch_generators.hpp>

#include "support/errors.hpp"

namespace resume_changes_test {
using namespace lockstep;
using namespace support;
using lockstep::detail::ResumeChanges;

TEST_CASE("a refusal has a line for each name that is not allowed, and the words that allow them", "[core]") {
  ResumeChanges changes({"dataset size", "critic/eps"});
  CHECK(!changes.compare("seed", "1", "1"));
  changes.compare("shards", "2", "3");
  changes.compare("critic/eps", "1", "2");
  changes.compare("actor/eps", "1", "2");
  changes.add("my list", "my list is gone");
  CHECK(error_of<OptionError>([&] { changes.throw_if_refused("no"); }) ==
        "no:\n  eps of actor is 1 in the checkpoint and 2 here\n  my list is gone\nUndo that, or go on with "
        "--allow-change eps --allow-change 'my list' or, in code, allow_changes = {\"eps\", \"my list\"}");
}

TEST_CASE("a name that is not known is answered with the one that was meant", "[core]") {
  const auto [typed, meant] = GENERATE(table<std::string, std::string>({{"learning_rate", "lr"},
                                                                        {"batch_size", "batch"},
                                                                        {"micro-batch", "micro_batch"},
                                                                        {"scheduler", "schedule"},
                                                                        {"heeds", "heads"}}));
  ResumeChanges changes({typed});
  changes.check_names({"heads"}, {});
  CHECK_THROWS_MATCHES(changes.throw_if_refused(""), OptionError, Says({"nearest name is '" + meant + "'"}));
}

}  // namespace resume_changes_test
