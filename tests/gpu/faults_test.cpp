// Faults that only the simulator can inject.
#include <lockstep/comm/detail/c10d.hpp>

#include <deque>

#include "gpu/layers.hpp"
#include "gpu/simulator/simulator.hpp"
#include "support/jobs.hpp"

namespace gpu_faults_test {
using namespace lockstep;
using namespace support;
using namespace std::chrono_literals;
using simulator::NcclFault;

struct SaysWhenUnwound {
  ~SaysWhenUnwound() { std::fputs("unwound\n", stderr); }
};

void befall(const Json& job, const std::string& place, const Group& group) {
  if (job["place"] != place) return;
  if (job.contains("nccl")) return simulator::inject(job["nccl"], job["kind"]);
  const bool culprit = group.rank() + 1 == group.size();
  if (culprit) simulator::break_device();
  // As PyTorch's own threads and destructors do.
  if (culprit && place == "thread") std::thread([&] { torch::ones({1}, group.device()); }).join();
  if (place == "busy host") std::this_thread::sleep_for(10min);
}

/// Meets its fault in the third step.
const MainProgram faulty("faulty GPU job", [](int argc, char** argv, const Json& job) {
  if (job["place"] == "start") simulator::inject(job["nccl"], "all_reduce");
  const LaunchOptions launch_options{.nproc = job.value("ranks", 2),
                                     .timeout = std::chrono::seconds(job.value("timeout", 100)),
                                     .start_timeout = std::chrono::seconds(job.value("start_timeout", 100))};
  return launch(argc, argv, launch_options, [&](Group& group) {
    const SaysWhenUnwound witness;
    auto options = Layers::options(job);
    if (job.contains("directory"))
      options.checkpoints = {.directory = job["directory"], .every = steps(job.value("every", 1))};
    options.check_replicas_every = 0;
    Layers layers(group, options);
    const auto held_out = numbers(8);
    for (auto& step : layers.run.steps(numbers(64))) {
      const auto at = [&](const char* place) { step.number() == 3 ? befall(job, place, group) : void(); };
      for (auto& ids : step) {
        if (job["place"] == "busy host" && step.number() == 3)
          simulator::inject(NcclFault::stall, "all_reduce");
        at("pass");
        step.backward_mean(layers.loss(ids), ids.size(0));
      }

      for (const auto* place : {"thread", "busy host", "update"}) at(place);
      step.update();
      if (job.contains("directory")) continue;
      auto evaluation = layers.run.evaluate(held_out);
      for (auto& ids : evaluation) {
        at("evaluation");
        evaluation.add_sum("loss", layers.loss(ids));
      }
      evaluation.finish();
    }
  });
});

std::string failure_of(const Json& job) {
  CAPTURE(job);
  const auto outcome = run(faulty.command(job), {.time_limit = 40s});
  INFO(outcome.output);
  CHECK(outcome.status == 1);
  return outcome.output;
}

TEST_CASE("a sticky CUDA error ends the job with its message and status 1", "[gpu][simulator]") {
  const auto [ranks, place] = GENERATE(
      table<int, std::string>({{1, "pass"}, {1, "evaluation"}, {1, "thread"}, {2, "pass"}, {2, "thread"}}));
  CHECK_THAT(failure_of({{"ranks", ranks}, {"place", place}}),
             Says({ranks == 1 ? "lockstep: CUDA error" : "lockstep: rank 1 failed: CUDA error"}));
}

TEST_CASE("a sticky error that only the watchdog meets is named, and is not taken for a death",
          "[gpu][simulator]") {
  // Both ranks have buckets that never end, and then sleep.
  CHECK_THAT(failure_of({{"place", "busy host"}}), Says({"rank 1", "CUDA error"}));
}

TEST_CASE("a start of NCCL that stalls is timed, and the message says what to try", "[gpu][simulator]") {
  CHECK_THAT(failure_of({{"place", "start"}, {"nccl", NcclFault::stall}, {"start_timeout", 5}}),
             Says({"timed out after 5 s", "NCCL_SOCKET_IFNAME", "NCCL_DEBUG=INFO"}));
}

TEST_CASE("an error of NCCL's is reported in its words", "[gpu][simulator]") {
  CHECK_THAT(failure_of({{"place", "update"}, {"nccl", NcclFault::network_error}, {"kind", "all_gather"}}),
             Says({"a collective failed on rank", "NCCL error: remote process exited", "unwound"}));
}

TEST_CASE("a stall is timed even while NCCL does not answer", "[gpu][simulator]") {
  const Json job{
      {"place", "update"}, {"nccl", NcclFault::blocked_queries}, {"kind", "all_gather"}, {"timeout", 3}};
  CHECK_THAT(failure_of(job), Says({"timed out after 3 s in a collective in update at step 3"}));
}

TEST_CASE("what an aborted collective leaves is neither applied nor saved, and the ranks unwind",
          "[gpu][simulator]") {
  const TempDir folder;
  // The buffers' sum comes after the control message, which is therefore sound.
  const Json job{{"place", "update"},
                 {"nccl", NcclFault::stall},
                 {"kind", "all_reduce"},
                 {"timeout", 3},
                 {"directory", folder.path()}};
  CHECK_THAT(failure_of(job),
             Says({"timed out after 3 s", "unwound", "go back to step 2", "may have been aborted"}));
  CHECK(newest_checkpoint(folder.path())->step == 2);
}

TEST_CASE("a step whose collectives had ended before NCCL failed is rescued, with its bits",
          "[gpu][simulator]") {
  const TempDir folder, unbroken;
  const Json job{{"place", "update"}, {"nccl", NcclFault::network_error}, {"kind", "all_gather"},
                 {"exact", true},     {"directory", folder.path()},       {"every", 100}};
  CHECK_THAT(failure_of(job), Says({"NCCL error", "step 2 is saved"}));
  run_ok(
      faulty.command({{"place", "nowhere"}, {"exact", true}, {"directory", unbroken.path()}, {"every", 2}}));
  const auto* tensors = "step-0000000002/tensors.safetensors";
  CHECK((read_file(folder / tensors) == read_file(unbroken / tensors)));
}

TEST_CASE("an earlier job's NCCL error in torchrun's store does not end the next job", "[gpu][simulator]") {
  lockstep::detail::Endpoint endpoint{.host = "127.0.0.1", .one_host = true};
  const auto store = lockstep::detail::open_store(endpoint, /*serve=*/true, 60s);
  store->set("exception_dump", std::string("0"));
  std::deque<Process> ranks;
  for (const auto* rank : {"0", "1"}) {
    ranks.emplace_back(faulty.command({{"place", "nowhere"}}),
                       ProcessOptions{.environment = {{"TORCHELASTIC_RUN_ID", "restarted"},
                                                      {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                                                      {"MASTER_ADDR", endpoint.host},
                                                      {"MASTER_PORT", std::to_string(endpoint.port)},
                                                      {"WORLD_SIZE", "2"},
                                                      {"LOCAL_WORLD_SIZE", "2"},
                                                      {"RANK", rank},
                                                      {"LOCAL_RANK", rank}}});
  }
  for (auto& rank : ranks) {
    const auto outcome = rank.wait();
    INFO(outcome.output);
    CHECK(outcome.status == 0);
  }
}

const RankProgram short_of_memory("a GPU short of memory", [](Group& group, const Json&) {
  if (!group.is_main()) simulator::limit_memory(5000);
  return Json(
      fit_micro_batch(group, 64, [&](std::int64_t size) { torch::ones({size, 100}, group.device()); }));
});

TEST_CASE("a micro-batch is fitted to the GPU with the least memory", "[gpu][simulator][one-gpu]") {
  CHECK(agreed(short_of_memory.run(2)) == 8);
}

}  // namespace gpu_faults_test
