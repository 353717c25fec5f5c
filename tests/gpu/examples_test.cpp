#include <deque>

#include "support/jobs.hpp"
#include "support/training.hpp"

namespace gpu_examples_test {
using namespace support;

std::string digest_in(const std::string& output) {
  const auto at = output.rfind("weights ");
  REQUIRE(at != std::string::npos);
  return output.substr(at, 24);
}

Arguments gpt(const Arguments& more) {
  const std::string program = GPU_EXAMPLES_DIR "/gpt";
  return Arguments{program, "--device",        "cuda", "--full-determinism", "--steps",
                   "6",     "--sample-length", "0"} +
         more;
}

TEST_CASE("gpt has the same bits on 1 to 4 ranks, and across a resume", "[gpu][one-gpu]") {
  const auto alone = digest_in(run_ok(gpt({})));
  for (const auto* ranks : {"2", "3", "4"}) CHECK(digest_in(run_ok(gpt({"--nproc", ranks}))) == alone);
  const TempDir folder;
  run_ok(gpt({"--nproc", "2", "--checkpoint-dir", folder.path(), "--stop-after", "3"}));
  CHECK(digest_in(run_ok(gpt({"--nproc", "3", "--checkpoint-dir", folder.path()}))) == alone);
}

TEST_CASE("gpt has the same bits with sharding and recomputing, and across resumes between them",
          "[gpu][one-gpu]") {
  const Arguments plain{"--max-ranks", "8",       "--batch", "18",        "--micro-batch",
                        "2",           "--width", "16",      "--context", "8"};
  const auto lean = plain + Arguments{"--shard-optimizer", "--recompute"};
  const auto expected = digest_in(run_ok(gpt(plain)));
  const TempDir folder;
  const Arguments saving{"--checkpoint-dir", folder.path()};
  for (int stop = 0; const int ranks : {1, 2, 3, 4, 7}) {
    run_ok(gpt(lean + saving +
               Arguments{"--nproc", std::to_string(ranks), "--stop-after", std::to_string(++stop)}));
  }
  CHECK(digest_in(run_ok(gpt(plain + saving + Arguments{"--nproc", "3"}))) == expected);
}

TEST_CASE("gpt has those bits over NCCL on one GPU, if each rank passes for a host", "[one-gpu]") {
  const auto port = free_port();
  std::deque<Process> ranks;
  for (int rank = 0; rank < 3; ++rank) {
    auto task = slurm_task(rank, 3, port);
    task.environment["NCCL_HOSTID"] = fmt::format("host-{}", rank);
    ranks.emplace_back(gpt({"--backend", "nccl"}), task);
  }
  for (auto& rank : ranks) {
    const auto outcome = rank.wait();
    INFO(outcome.output);
    REQUIRE(outcome.status == 0);
  }
  CHECK(digest_in(ranks[0].output()) == digest_in(run_ok(gpt({}))));
}

TEST_CASE("the README's loop runs as written, and says so if its ranks share a GPU", "[gpu][one-gpu]") {
  const auto output = run_ok({GPU_EXAMPLES_DIR "/minimal"});
  CHECK_THAT(output, Says({"weights "}));
  const bool says_so = output.find("share GPUs over Gloo") != std::string::npos;
  CHECK(says_so == (torch::cuda::device_count() == 1));
}

TEST_CASE("NCCL is refused if it is asked for and there are more ranks than GPUs", "[one-gpu]") {
  const auto outcome =
      run(gpt({"--backend", "nccl", "--nproc", std::to_string(torch::cuda::device_count() + 1)}));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output, Says({"NCCL needs a GPU for each", "Backend::gloo"}));
}

}  // namespace gpu_examples_test
