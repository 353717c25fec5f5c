#include <fmt/format.h>
#include <catch2/generators/catch_generators.hpp>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <csignal>
#include <sstream>

#include "examples/output.hpp"
#include "support/errors.hpp"
#include "support/process.hpp"

namespace training_test {
using namespace support;
using Json = nlohmann::json;

Arguments on(int ranks) { return {"--nproc", std::to_string(ranks)}; }

Arguments small_gpt() {
  return {example("gpt"),    "--device", "cpu",           "--width", "16", "--context", "16", "--layers", "1",
          "--sample-length", "0",        "--micro-batch", "4"};
}

std::vector<Json> read_log(const std::filesystem::path& path) {
  std::istringstream lines(read_file(path));
  std::vector<Json> records;
  for (std::string line; std::getline(lines, line);) records.push_back(Json::parse(line));
  return records;
}

/// What must not depend on how a run was carried out.
Json course_of(const std::filesystem::path& log) {
  Json course;
  for (const auto& record : read_log(log)) {
    course.push_back(
        {record["step"], record["samples"], record["global_batch"], record["lr"], record["loss"]});
  }
  return course;
}

std::string exported_by(const Arguments& command) {
  const TempDir folder;
  run_ok(command + Arguments{"--export", folder / "weights"});
  return read_file(folder / "weights");
}

TEST_CASE("gpt learns its default corpus on two ranks", "[examples][extra]") {
  const auto output =
      run_ok(Arguments{example("gpt"), "--device", "cpu"} + on(2), {.time_limit = std::chrono::minutes(10)});
  CHECK(number_after("validation loss ", output) < 2.1);
  CHECK_THAT(output, Says({"step 800/800", "sample:"}));
}

TEST_CASE("without full determinism, gpt takes the same course on any layout up to rounding",
          "[examples][extra]") {
  const TempDir folder;
  const auto course_on = [&](int ranks) {
    const auto log = folder / std::to_string(ranks);
    run_ok(
        Arguments{example("gpt"), "--device", "cpu", "--steps", "30", "--rampup", "8:8:400", "--log", log} +
        on(ranks));
    return course_of(log);
  };
  const auto alone = course_on(1);
  REQUIRE(alone.size() == 30);
  for (const int ranks : {2, 3}) {
    const auto course = course_on(ranks);
    REQUIRE(course.size() == 30);
    for (std::size_t step = 0; step < 30; ++step) {
      for (const int field : {0, 1, 2, 3}) CHECK(course[step][field] == alone[step][field]);
      CHECK(std::abs(course[step][4].get<double>() - alone[step][4].get<double>()) < 1e-3);
    }
  }
}

TEST_CASE("gpt exports the same bytes on any number of ranks, and across stops and kills",
          "[examples][extra]") {
  const TempDir folder;
  const auto command =
      small_gpt() + Arguments{"--full-determinism", "--steps", "120", "--batch", "44", "--rampup", "4:8:900"};
  const auto expected = exported_by(command + Arguments{"--log", folder / "unbroken"});
  for (const int ranks : {2, 3, 4, 8}) {
    CAPTURE(ranks);
    CHECK((exported_by(command + on(ranks)) == expected));
  }
  CHECK((exported_by(command + Arguments{"--seed", "4294967338"}) != expected));

  const auto log = folder / "broken";
  const auto resumable =
      command + Arguments{"--checkpoint-dir", folder / "saved", "--checkpoint-every", "7", "--log", log};
  run_ok(resumable + on(3) + Arguments{"--stop-after", "10"});
  CHECK(read_log(log).size() == 10);
  for (const auto& [ranks, steps] : {std::pair{2, 25}, {4, 50}}) {
    Process job(resumable + on(ranks));
    const int enough = steps;
    REQUIRE(job.wait_until([&] { return std::ranges::count(read_file(log), '\n') >= enough; }));
    ::kill(job.id(), SIGKILL);
    job.wait();
  }
  CHECK((exported_by(resumable + on(1)) == expected));
  CHECK(course_of(log) == course_of(folder / "unbroken"));
}

TEST_CASE("gpt exports the same bytes with and without sharding, and across resumes between them",
          "[examples][extra]") {
  const auto command =
      small_gpt() + Arguments{"--full-determinism", "--steps", "12", "--batch", "76", "--max-ranks", "8"};
  const Arguments lean{"--shard-optimizer", "--recompute"};
  const auto expected = exported_by(command);
  const TempDir folder;
  const auto resumable = command + Arguments{"--checkpoint-dir", folder.path()};
  for (int stop = 0; const int ranks : {1, 2, 3, 4, 7}) {
    CAPTURE(ranks);
    CHECK((exported_by(command + lean + on(ranks)) == expected));
    CHECK((exported_by(command + on(ranks)) == expected));
    run_ok(resumable + on(ranks) + (ranks == 3 ? Arguments() : lean) +
           Arguments{"--stop-after", std::to_string(stop += 2)});
  }
  CHECK((exported_by(resumable + on(2)) == expected));
}

TEST_CASE("gpt --mix exports the same bytes on any layout and across a resume", "[examples]") {
  const TempDir folder;
  write_file(folder / "my notes.txt", read_file(source_path("LICENSE")));
  const auto mix =
      fmt::format("{}:3 {}:1", source_path("README.md").string(), (folder / "my notes.txt").string());
  const auto command =
      small_gpt() + Arguments{"--full-determinism", "--steps", "20", "--batch", "12", "--mix", mix};
  const auto expected = exported_by(command + Arguments{"--log", folder / "log"});
  CHECK(read_log(folder / "log").back()[(folder / "my notes.txt/samples").string()] == 60);
  CHECK((exported_by(command + on(4)) == expected));
  const auto resumable = command + Arguments{"--checkpoint-dir", folder / "run"};
  run_ok(resumable + on(3) + Arguments{"--stop-after", "7"});
  CHECK((exported_by(resumable + on(2)) == expected));
  CHECK_THAT(run(small_gpt() + Arguments{"--mix", "a.txt"}).output, Says({"--mix", "web.txt:0.7"}));
}

TEST_CASE("the guide's commands lead from a loss spike to its sample", "[examples][extra]") {
  const TempDir folder;
  std::filesystem::create_directory_symlink(std::filesystem::path(example("gpt")).parent_path().parent_path(),
                                            folder / "build");
  const auto guide = read_file(source_path("docs/reporting.md"));
  const auto start = guide.find("```sh\n") + 6;
  run_ok({"sh", "-ec",
          "cd \"$0\"; export CUDA_VISIBLE_DEVICES=; " +
              guide.substr(start, guide.find("```", start) - start) +
              "$train --resume-from out/step-0000000070 --pass-over 75:75 --allow-change pass_over "
              "--stop-after 76 --log branch.jsonl",
          folder.path()});
  const auto spike = read_log(folder / "job.jsonl").at(136);
  const auto& losses = spike["updates"][0]["losses"];
  CHECK(losses[2][1].get<double>() > 3 * losses[1][1].get<double>());
  CHECK(spike["data"][2]["indices"] == Json{975, 771});
  CHECK(read_log(folder / "branch.jsonl").at(4)["step"] == 76);
}

TEST_CASE("gpt learns in half precision, with the same bytes on any number of ranks", "[examples][extra]") {
  const TempDir folder;
  const std::string precision = GENERATE("bf16", "fp16");
  const auto command = small_gpt() + Arguments{"--full-determinism", "--steps", "40", "--lr", "0.02",
                                               "--precision",        precision};
  const auto expected = exported_by(command + Arguments{"--log", folder / "log"});
  const auto log = read_log(folder / "log");
  CHECK(log.back()["loss"].get<double>() < log.front()["loss"].get<double>() - 1.5);
  for (const int ranks : {2, 3}) CHECK((exported_by(command + on(ranks)) == expected));
}

TEST_CASE("gpt refuses a bad option by name, value and fix, before any training", "[examples]") {
  const auto [flags, fix] = GENERATE(table<Arguments, std::string>({
      {{"--nproc", "0"}, "from 1"},
      {{"--seed", "-1"}, "18446744073709551615"},
      {{"--steps", "ten"}, "whole number"},
      {{"--precision", "fp8"}, "bf16"},
      {{"--batch", "64:16"}, "start at 0"},
      {{"--rampup", "8:0:100"}, "increment"},
      {{"--heads", "5"}, "divisor"},
      {{"--lr", "1,5"}, "1.5"},
      {{"--layers", "0x2"}, "whole number"},
      {{"--export", "/proc/self/weights"}, "cannot write"},
  }));
  const auto outcome = run(Arguments{example("gpt")} + flags);
  CHECK(outcome.status != 0);
  CHECK_THAT(outcome.output, Says({flags[0], flags[1], fix}));
  CHECK_THAT(outcome.output, !Says({"step 1"}));
}

TEST_CASE("gpt takes a new rate when that is named, and refuses every other change", "[examples][extra]") {
  const TempDir folder;
  write_file(folder / "text/a.txt", std::string(500, 'a'));
  const auto start = [&](const std::string& stop, const Arguments& flags) {
    return run(Arguments{example("gpt"), "--device", "cpu", "--steps", "1K", "--context", "064", "--width",
                         "16", "--data", folder / "text", "--checkpoint-dir", folder / "text/saved", "--log",
                         folder / "log", "--stop-after", stop} +
               flags);
  };
  const auto rate_of_step = [&](int step) {
    return read_log(folder / "log").at(step - 1)["lr"].get<double>() * 50 / (step - 1);
  };
  CHECK_THAT(start("2", {"--lr", "0.01"}).output, Says({"a.txt", "2/1000"}));
  CHECK(read_log(folder / "log")[0]["tokens"] == 64 * read_log(folder / "log")[0]["samples"].get<int>());
  CHECK_THAT(start("3", {"--lr", "0.001"}).output, Says({"0.01", "0.001", "--allow-change lr"}));
  CHECK(start("4", {"--lr", "0.001", "--allow-change", "lr", "--nproc", "2"}).status == 0);
  CHECK(std::abs(rate_of_step(2) - 0.01) < 1e-12);
  CHECK(std::abs(rate_of_step(3) - 0.001) < 1e-12);
  CHECK_THAT(start("5", {"--heads", "1"}).output, Says({"cannot resume", "heads is", "1 here"}));
  write_file(folder / "text/a.txt", std::string(500, 'b'));
  CHECK_THAT(start("5", {}).output, Says({"cannot resume", "data is"}));
}

TEST_CASE("the GAN learns, stops early, and resumes on other layouts to the same bytes",
          "[examples][extra]") {
  const TempDir folder;
  const Arguments command{example("gan"), "--device", "cpu", "--full-determinism"};
  const auto output = run_ok(command + Arguments{"--export", folder / "unbroken"});
  CHECK(number_after("best distance ", output) < 0.2);
  const auto steps = static_cast<int>(number_after(" after ", output));
  CHECK(steps < 5000);

  // The second stop falls where patience is already running out.
  const auto resumable = command + Arguments{"--checkpoint-dir", folder / "saved"};
  run_ok(resumable + on(3) + Arguments{"--stop-after", "60"});
  run_ok(resumable + on(1) + Arguments{"--stop-after", std::to_string(steps - 120)});
  CHECK((exported_by(resumable + on(2)) == read_file(folder / "unbroken")));
}

TEST_CASE("the minimal example learns", "[examples]") {
  const auto output = run_ok({example("minimal")});
  CHECK(number_after("step 300/300  loss ", output) < 0.05);
}

}  // namespace training_test
