#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>
#include <lockstep/run/number_flags.hpp>

#include "support/files.hpp"

namespace flags_test {

TEST_CASE("flags of one's own, in decimal", "[run]") {
  CLI::App app;
  int context = 0;
  double lr = 0;
  app.add_option("--context", context);
  app.add_option("--lr", lr);
  lockstep::read_numbers_in_decimal(app);
  app.parse("--context 064 --lr 3e-4");
  CHECK(std::pair(context, lr) == std::pair(64, 3e-4));
  CHECK_THROWS_AS(app.parse("--lr 1,5"), CLI::ValidationError);
  CHECK(lockstep::count_from("1.5K") == 1500);
}

TEST_CASE("each of the usual flags sets its option", "[run]") {
  lockstep::Flags flags{
      .launch = {}, .run = {.batch = 32, .micro_batch = 8}, .data = "corpus", .export_file = {}};
  CLI::App app;
  lockstep::add_flags(app, flags);
  app.parse(
      "--nproc 2 --workers 1 --threads 3 --device cpu --backend gloo --timeout 60 --seed "
      "18446744073709551615 "
      "--full-determinism --precision bf16 --steps 9 --rampup 8:8:1000 --batch 64 --micro-batch 4 --data d "
      "--checkpoint-dir c --checkpoint-every 5 --checkpoint-in-background --allow-change seed --stop-after 2 "
      "--time-limit 7 --log l --tensorboard t --export e");
  CHECK(flags.launch.nproc == 2);
  CHECK(flags.run.seed == std::numeric_limits<std::uint64_t>::max());
  CHECK(flags.run.precision == lockstep::Precision::bf16);
  CHECK(flags.run.batch.size_at(0) == 8);
  CHECK(flags.run.batch.largest_size() == 64);
  CHECK(flags.run.loader.workers == 1);
  CHECK(flags.run.threads == 3);
  CHECK(flags.launch.device == lockstep::DeviceChoice::cpu);
  CHECK(flags.launch.backend == lockstep::Backend::gloo);
  CHECK(flags.launch.timeout == std::chrono::minutes(1));
  CHECK(flags.run.full_determinism);
  CHECK(flags.run.length == lockstep::steps(9));
  CHECK(flags.run.micro_batch == 4);
  CHECK(flags.data == "d");
  CHECK(flags.run.checkpoints.directory == "c");
  CHECK(flags.run.checkpoints.every == lockstep::steps(5));
  CHECK(flags.run.checkpoints.background);
  CHECK(flags.run.checkpoints.allow_changes == std::vector<std::string>{"seed"});
  CHECK(flags.run.stop.after_steps == 2);
  CHECK(flags.run.stop.time_limit == std::chrono::seconds(7));
  CHECK(flags.run.report.log == "l");
  CHECK(flags.run.report.tensorboard == "t");
  CHECK(flags.export_file == "e");
}

TEST_CASE("the interval between checkpoints is a count of steps, or a time with its unit", "[run]") {
  const auto parsed = [](const std::string& text) {
    lockstep::Flags flags;
    CLI::App app;
    lockstep::add_flags(app, flags);
    app.parse("--checkpoint-dir out --checkpoint-every " + text);
    return flags.run.checkpoints.every;
  };
  CHECK(parsed("2K") == lockstep::steps(2000));
  CHECK(parsed("30s").time == std::chrono::seconds(30));
  CHECK(parsed("5min").time == std::chrono::minutes(5));
  CHECK(parsed("1.5h").time == std::chrono::minutes(90));
  CHECK_THROWS_AS(parsed(GENERATE("10m", "min", "5 parsecs")), CLI::ParseError);
}

TEST_CASE("each of the advanced flags sets its option", "[run]") {
  lockstep::Flags flags;
  CLI::App app;
  lockstep::add_flags(app, flags);
  app.parse(
      "--max-ranks 08 --shard-optimizer --fingerprints f --resume-from r --allow-change lr --pass-over 3:4 "
      "1K:2K --pass-over 9:9 --profile p --profile-steps 10:1K");
  CHECK(flags.run.profile.file == "p");
  CHECK(flags.run.profile.steps.value().first == 10);
  CHECK(flags.run.profile.steps.value().last == 1000);
  CHECK(flags.run.checkpoints.optional);
  CHECK(flags.run.max_ranks == 8);
  CHECK(flags.run.shard_optimizer);
  CHECK(flags.run.fingerprints == "f");
  CHECK(flags.run.checkpoints.resume_from == "r");
  CHECK(flags.run.checkpoints.allow_changes == std::vector<std::string>{"lr"});
  std::vector<std::int64_t> ends;
  for (const auto& [first, last] : flags.run.pass_over) ends.insert(ends.end(), {first, last});
  CHECK(ends == std::vector<std::int64_t>{3, 4, 1000, 2000, 9, 9});
}

TEST_CASE("a program's own flag takes the place of an advanced one, whichever is added first", "[run]") {
  lockstep::Flags flags;
  CLI::App app;
  std::string before, after;
  app.add_option("--resume-from", before);
  lockstep::add_flags(app, flags);
  app.add_option("--max-ranks", after);
  app.parse("--resume-from a --max-ranks b");
  CHECK(before == "a");
  CHECK(after == "b");
  CHECK(flags.run.checkpoints.resume_from.empty());
  CHECK_FALSE(flags.run.max_ranks);
}

}  // namespace flags_test
