// lockstep through the real host code of PyTorch's CUDA wheel. The operators, devices, streams and errors are
// real here, and no number is.
#include <lockstep/python/compiled_model.hpp>

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <regex>
#include <set>

#include "cuda_host/null_runtime/null_runtime.hpp"
#include "gpu/layers.hpp"

namespace host_code_test {
using namespace lockstep;
using namespace support;
using namespace std::chrono_literals;

/// Notes LibTorch's operators, and gives the host something to decide by: new memory on a GPU holds zeros,
/// and `cat` of vectors copies.
class Operators {
 public:
  static void watch() {
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& event) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      if (event.action_ == event.ALLOC) std::memset(reinterpret_cast<void*>(event.addr_), 0, event.size_);
    });
    at::addGlobalCallback(at::RecordFunctionCallback(begin, end).needsInputs(true).needsOutputs(true));
  }

  static std::set<std::string> seen() {
    const std::scoped_lock lock(mutex);
    return names;
  }

 private:
  struct Parts : at::ObserverContext {
    std::vector<at::Tensor> tensors;
  };

  static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& call) {
    const std::scoped_lock lock(mutex);
    if (*names.emplace(call.name()).first != "aten::cat") return nullptr;
    auto parts = std::make_unique<Parts>();
    parts->tensors = call.inputs()[0].toTensorVector();
    return parts;
  }

  static void end(const at::RecordFunction& call, at::ObserverContext* context) {
    if (context == nullptr || call.outputs().empty()) return;
    const auto& joined = call.outputs()[0].toTensor();
    auto* next = static_cast<char*>(joined.mutable_data_ptr());
    for (const auto& part : static_cast<Parts*>(context)->tensors) {
      if (!joined.is_cuda() || joined.dim() != 1 || part.dtype() != joined.dtype() || !part.is_contiguous())
        return;
      next = std::copy_n(static_cast<const char*>(part.const_data_ptr()), part.nbytes(), next);
    }
  }

  static inline std::mutex mutex;
  static inline std::set<std::string> names;
};

/// What this rank has asked of CUDA and NCCL.
Json summary() {
  std::set<int> devices, peers;
  std::set<std::string> names;
  bool nccl_has_priority = true;
  for (const auto& call : null_runtime::calls()) {
    names.insert(call.name);
    devices.insert({call.device, call.stream_device < 0 ? call.device : call.stream_device});
    if (call.peer >= 0) peers.insert(call.peer);
    if (call.name.starts_with("nccl") && call.name != "ncclCommInitRank")
      nccl_has_priority &= call.stream_priority < 0;
  }
  return {{"devices", devices},
          {"peers", peers},
          {"calls", names},
          {"nccl has priority", nccl_has_priority},
          {"operators", Operators::seen()}};
}

std::int64_t nccl_calls() {
  return std::ranges::count_if(null_runtime::calls(),
                               [](const auto& call) { return call.name.starts_with("nccl"); });
}

bool has(const Json& list, const std::string& name) {
  return list.get<std::set<std::string>>().contains(name);
}

void check_own_gpus(const std::vector<Json>& by_rank) {
  for (int rank = 0; const auto& seen : by_rank) {
    CHECK(seen["devices"] == Json{rank++});
    CHECK(seen["nccl has priority"] == true);
    CHECK(has(seen["calls"], "launch"));
  }
}

const RankProgram with_run("host code: Run", [](Group& group, const Json& job) {
  Operators::watch();
  if (job.contains("hosts"))
    lockstep::detail::state_of(group).hosts =
        lockstep::detail::Hosts(job["hosts"].get<std::vector<std::string>>());
  auto options = Layers::options(job);
  options.shard_optimizer = job.value("shard", false);
  options.checkpoints = {.directory = job.value("directory", ""), .background = true};
  options.stop.after_steps = job.value("stop", 4);
  options.loader.workers = 1;
  Layers layers(group, options);
  Json seen;
  for (auto& step : layers.run.steps(numbers(64))) {
    const auto before = nccl_calls();
    layers.pass(step);
    seen["sent in backward"] = nccl_calls() > before;
    if (step.update().applied()) seen["steps"].push_back(step.number());
  }
  seen.update(summary());
  return seen;
});

TEST_CASE("a Run sends its buckets to NCCL during backward, and each rank stays on its GPU") {
  const bool exact = GENERATE(false, true);
  const auto by_rank = with_run.run(2, {{"exact", exact}});
  check_own_gpus(by_rank);
  for (const auto& seen : by_rank) {
    CHECK(seen["steps"] == Json{1, 2, 3, 4});
    CHECK(seen["sent in backward"] == true);
    CHECK(has(seen["calls"], "ncclSend") == exact);
    CHECK(has(seen["operators"], "aten::_fused_adamw_"));
  }
}

TEST_CASE("a sharded optimizer is saved in the background, and resumed") {
  const TempDir folder;
  Json job{{"exact", true}, {"shard", true}, {"directory", folder.path()}, {"stop", 2}};
  check_own_gpus(with_run.run(2, job));
  job["stop"] = 4;
  const auto resumed = with_run.run(2, job);
  check_own_gpus(resumed);
  CHECK(resumed[1]["steps"] == Json{3, 4});
}

TEST_CASE("on two hosts, a rank has NCCL connect it only to its neighbour and to its like on the other") {
  const Json job{{"exact", true}, {"shard", GENERATE(false, true)}, {"hosts", {"a", "a", "b", "b"}}};
  const auto by_rank = with_run.run(4, job);
  check_own_gpus(by_rank);
  for (int rank = 0; rank < 4; ++rank)
    CHECK(by_rank[rank]["peers"] == Json(std::set{rank, rank ^ 1, rank ^ 2}));
}

const RankProgram with_data_parallel("host code: DataParallel", [](Group& group, const Json&) {
  Operators::watch();
  torch::manual_seed(0);
  torch::nn::Linear model(4, 4);
  model->to(group.device());
  for (const auto type : {at::kUInt16, at::kUInt32, at::kUInt64})
    model->register_buffer(c10::toString(type), torch::ones({3}, type).to(group.device()));
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  DataParallel parallel(group, model, optimizer);
  for (int step = 0; step < 2; ++step) {
    for ([[maybe_unused]] const auto index : parallel.begin_step(step, 4))
      parallel.backward_mean(model(torch::ones({2, 4}, group.device())).sum(), 2);
    if (!parallel.update().applied()) throw std::logic_error("an update was skipped");
  }
  return summary();
});

TEST_CASE("DataParallel trains a model with unsigned buffers") {
  const auto by_rank = with_data_parallel.run(2);
  check_own_gpus(by_rank);
  CHECK(has(by_rank[1]["calls"], "ncclAllReduce"));
}

TEST_CASE("an operator that PyTorch compiles at run time finds NVRTC's builtins") {
  ::setenv("USE_PYTORCH_KERNEL_CACHE", "0", 1);
  CHECK(torch::ones({4}, at::kComplexFloat).cuda().abs().scalar_type() == at::kFloat);
}

const MainProgram failing("host code: failure", [](int argc, char** argv, const Json& job) {
  if (job["place"] == "start") null_runtime::stall_nccl_start();
  return launch(argc, argv, {.nproc = 2, .start_timeout = 20s}, [&](Group& group) {
    Operators::watch();
    auto options = Layers::options(job);
    options.checkpoints.directory = job.value("directory", "");
    Layers layers(group, options);
    try {
      for (auto& step : layers.run.steps(numbers(64))) {
        layers.pass(step);
        if (step.number() == 3 && group.rank() == 1) null_runtime::break_nccl();
        step.update();
      }
    } catch (const GroupError&) {
      fmt::print(stderr, "rank {} got a GroupError\n", group.rank());
      throw;
    }
  });
});

TEST_CASE("an error of NCCL's reaches every rank as a GroupError, and the rescue comes to an end") {
  const TempDir folder;
  // torchrun sets this variable.
  const auto outcome = run(failing.command({{"place", "update"}, {"directory", folder.path()}}),
                           {.environment = {{"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"}}});
  INFO(outcome.output);
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output, Says({"rank 0 got a GroupError", "rank 1 got a GroupError"}));
  CHECK_THAT(outcome.output,
             Says({"lockstep: a collective failed on rank 1 in update at step 3: NCCL", "a network error"}));
  // Whether it saves depends on the weights' norms, which are not computed here.
  CHECK(std::regex_search(outcome.output, std::regex("Run: step [0-9]+ (is|cannot be) saved")));
}

TEST_CASE("a stall while NCCL makes its communicator is timed") {
  const auto outcome = run(failing.command({{"place", "start"}}));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output, Says({"timed out after 20 s", "NCCL_SOCKET_IFNAME"}));
}

const RankProgram with_exported("host code: exported", [](Group& group, const Json&) {
  Operators::watch();
  Run run(group, quiet({.batch = 4, .micro_batch = 2, .length = steps(4), .full_determinism = true}));
  CompiledModel model(EXPORTED_MODEL, group.device());
  FusedAdamW optimizer(model.parameters(), 1e-3);
  run.attach("model", model, optimizer);
  std::set<int> drawn_on;
  for (auto& step : run.steps()) {
    const auto length = std::array{12, 16, 7, 8}[step.number() - 1];
    for ([[maybe_unused]] auto& positions : step) {
      const auto x = torch::ones({2, length, 64}, group.device());
      step.backward_mean(model.loss(x, x.select(2, 0).to(at::kBool)).mean, 2);
      for (int gpu = 0; gpu < 2; ++gpu) {
        if (at::cuda::detail::getDefaultCUDAGenerator(gpu).get_offset() > 0) drawn_on.insert(gpu);
      }
    }
    step.update();
  }
  auto seen = summary();
  seen["drawn on"] = drawn_on;
  return seen;
});

TEST_CASE("an exported model draws its noise on its rank's GPU, and takes masks of any length",
          "[exported]") {
  const auto by_rank = with_exported.run(2);
  check_own_gpus(by_rank);
  CHECK(by_rank[0]["drawn on"] == Json{0});
  CHECK(by_rank[1]["drawn on"] == Json{1});
  CHECK(has(by_rank[1]["operators"], "aten::_efficient_attention_backward"));
}

}  // namespace host_code_test
