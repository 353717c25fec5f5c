#include "gpu/simulator/nccl.hpp"

#include <lockstep/comm/detail/c10d.hpp>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <numeric>
#include <set>
#include <thread>

#include "gpu/simulator/host_call.hpp"

namespace simulator {
namespace {

using lockstep::detail::BackendPtr;
using lockstep::detail::StorePtr;
using lockstep::detail::WorkPtr;
using Splits = std::vector<std::int64_t>;

/// A collective's kernel. It works on copies, so that after an abort Gloo cannot reach the device's memory.
struct Kernel {
  std::string kind;
  at::Tensor out, in;  ///< Host aliases.
  std::function<WorkPtr(c10d::Backend&, at::Tensor& out, at::Tensor& in)> start;
  Clock before{};
  std::int64_t launch = 0;  ///< Counted over all communicators.
  std::int64_t gpu = 0;
  NcclFault fault = NcclFault::none;
  std::promise<void> promise{};
  std::shared_future<void> end = promise.get_future().share();
  bool ended = false;
  std::exception_ptr error{};
};

struct Communicator {
  BackendPtr gloo;
  std::deque<std::shared_ptr<Kernel>> running{};
  bool aborted = false;
  bool closing = false;
};

/// Its mutex guards every Kernel and Communicator too.
struct Library {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Communicator> communicators;
  std::int64_t launches = 0;
  std::map<std::string, NcclFault> injected;
  bool queries_block = false;
};

Library& library() { return immortal<Library>(); }

void end_first_kernel(Communicator& communicator) {
  const auto kernel = std::move(communicator.running.front());
  communicator.running.pop_front();
  kernel->ended = true;
  kernel->promise.set_value();
  library().changed.notify_all();
}

void compare_with_peers(c10d::Backend& gloo, const Kernel& kernel) {
  const auto kind = static_cast<std::int64_t>(std::hash<std::string>()(kernel.kind));
  auto own = at::tensor({kernel.launch, kind, kernel.gpu});
  auto all = at::empty(own.numel() * gloo.getSize(), own.options());
  lockstep::detail::start_all_gather(gloo, all, own)->wait();
  const auto rows = all.view({-1, own.numel()});
  const auto peers = rows.accessor<std::int64_t, 2>();
  for (int peer = 0; peer < gloo.getSize(); ++peer) {
    if (peers[peer][0] != kernel.launch || peers[peer][1] != kind) {
      report_fault(fmt::format("misordered collectives: launch {} of rank {}, {}, meets launch {} of rank {}",
                               kernel.launch, gloo.getRank(), kernel.kind, peers[peer][0], peer));
    }
    TORCH_CHECK(peer == gloo.getRank() || peers[peer][2] != kernel.gpu, "Duplicate GPU detected (simulated)");
  }
}

at::Tensor compute(c10d::Backend& gloo, const Kernel& kernel) {
  kernel.before.await_collectives();
  TORCH_CHECK(kernel.fault != NcclFault::network_error, "NCCL error: remote process exited (simulated)");
  compare_with_peers(gloo, kernel);
  auto in = kernel.in.clone();
  auto out = kernel.out.is_same(kernel.in) ? in : at::empty_like(kernel.out);
  kernel.start(gloo, out, in)->wait();
  return out;
}

/// Returns early if a kernel cannot end. Only an abort ends it then.
void run_kernels(Communicator& communicator) {
  std::unique_lock lock(library().mutex);
  while (true) {
    library().changed.wait(lock, [&] { return !communicator.running.empty() || communicator.closing; });
    if (communicator.running.empty()) return;
    const auto kernel = communicator.running.front();
    if (kernel->fault == NcclFault::stall || kernel->fault == NcclFault::blocked_queries) return;
    lock.unlock();
    try {
      const auto result = compute(*communicator.gloo, *kernel);
      lock.lock();
      if (communicator.aborted) return;
      kernel->out.copy_(result);
    } catch (const std::exception&) {
      if (!lock.owns_lock()) lock.lock();
      kernel->error = std::current_exception();
      library().changed.notify_all();
      return;
    }
    end_first_kernel(communicator);
  }
}

class Work final : public c10d::Work {
 public:
  Work(const Communicator& communicator, std::shared_ptr<Kernel> kernel, c10::Device device, Clock clock)
      : communicator_(communicator), kernel_(std::move(kernel)), device_(device), clock_(std::move(clock)) {}

  bool isCompleted() override {
    std::unique_lock lock(library().mutex);
    library().changed.wait(lock, [&] {
      return !library().queries_block && (!communicator_.closing || communicator_.running.empty());
    });
    throw_if_broken();
    return kernel_->error || kernel_->ended;
  }

  std::exception_ptr exception() const override {
    const std::scoped_lock lock(library().mutex);
    return kernel_->error;
  }

  bool wait(std::chrono::milliseconds) override {
    make_stream_wait(current_stream(device_), clock_);
    return true;
  }

 private:
  const Communicator& communicator_;
  std::shared_ptr<Kernel> kernel_;
  c10::Device device_;
  Clock clock_;
};

/// One direction of a batch of messages, which are consecutive parts of one tensor.
struct Messages {
  Splits splits{};
  at::Tensor first{};

  WorkPtr add(const at::Tensor& message, int peer) {
    if (!first.defined()) first = message;
    splits[peer] = message.numel();
    return {};
  }

  at::Tensor take() {
    return std::exchange(first, {}).as_strided(
        {std::accumulate(splits.begin(), splits.end(), std::int64_t{0})}, {1});
  }
};

class Nccl final : public c10d::Backend {
 public:
  explicit Nccl(Communicator& communicator)
      : Backend(communicator.gloo->getRank(), communicator.gloo->getSize()),
        communicator_(communicator),
        thread_(run_kernels, std::ref(communicator)) {}

  ~Nccl() override {
    if (thread_.joinable()) thread_.detach();
  }

  const std::string getBackendName() const override { return "nccl"; }

  WorkPtr allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return launch("all_reduce", tensors[0], tensors[0], [options](auto& gloo, auto& out, auto&) {
      std::vector both{out};
      return gloo.allreduce(both, options);
    });
  }

  WorkPtr broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return launch("broadcast", tensors[0], tensors[0], [options](auto& gloo, auto& out, auto&) {
      std::vector both{out};
      return gloo.broadcast(both, options);
    });
  }

  WorkPtr _allgather_base(at::Tensor& all, at::Tensor& own, const c10d::AllgatherOptions&) override {
    return launch("all_gather", all, own, lockstep::detail::start_all_gather<c10d::Backend>);
  }

  void startCoalescing() override { sends_ = receives_ = {.splits = Splits(getSize())}; }

  WorkPtr send(std::vector<at::Tensor>& tensors, int peer, int) override {
    return sends_.add(tensors[0], peer);
  }
  WorkPtr recv(std::vector<at::Tensor>& tensors, int peer, int) override {
    return receives_.add(tensors[0], peer);
  }

  WorkPtr endCoalescing() override {
    return launch("all_to_all", receives_.take(), sends_.take(),
                  [from = receives_.splits, to = sends_.splits](auto& gloo, auto& out, auto& in) mutable {
                    return lockstep::detail::start_all_to_all(gloo, out, in, from, to);
                  });
  }

  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }

  void abort() override {
    std::unique_lock lock(library().mutex);
    communicator_.aborted = true;
    while (!communicator_.running.empty()) {
      const auto& out = communicator_.running.front()->out;
      if (out.numel() > 0) std::memset(out.mutable_data_ptr(), 0x3c, out.nbytes());
      end_first_kernel(communicator_);
    }
    library().changed.wait(lock, [] {
      return std::ranges::all_of(library().communicators,
                                 [](const auto& one) { return one.running.empty(); });
    });
  }

  void shutdown() override {
    std::unique_lock lock(library().mutex);
    communicator_.closing = true;
    library().changed.notify_all();
    library().changed.wait(lock, [&] { return communicator_.running.empty(); });
    lock.unlock();
    thread_.join();
  }

 private:
  WorkPtr launch(const std::string& kind, const at::Tensor& out, const at::Tensor& in,
                 decltype(Kernel::start) start) {
    for (const auto& tensor : {out, in}) {
      TORCH_CHECK(tensor.is_cuda() && !tensor.is_sparse() && tensor.is_contiguous(),
                  "Tensors must be CUDA, dense and contiguous (simulated)");
    }
    const auto device = in.device();
    if (!stream_) stream_ = stream_from_pool(device, /*high_priority=*/true);
    HostCall call;
    const auto kernel =
        std::make_shared<Kernel>(Kernel{kind, call.down(out), call.down(in), std::move(start)});
    const char* host = std::getenv("NCCL_HOSTID");
    kernel->gpu = static_cast<std::int64_t>(
        std::hash<std::string>()(fmt::format("{} {}", host != nullptr ? host : "", device.str())));
    kernel->before = clock_of(key_of(current_stream(device)));
    make_stream_wait(*stream_, kernel->before);
    auto clock = enqueue(*stream_, kernel->end);
    for (const auto& [tensor, access] : {std::pair{in, Access::read}, {out, Access::write}}) {
      note_access(tensor, access, *stream_, clock, kind);
      record_stream(tensor.storage().data_ptr(), *stream_);
    }
    count([](Counts& counts) { ++counts.collectives; });

    std::unique_lock lock(library().mutex);
    TORCH_CHECK(!communicator_.aborted, "NCCL communicator was aborted (simulated)");
    kernel->launch = ++library().launches;
    kernel->fault = std::exchange(library().injected[kind], NcclFault::none);
    library().queries_block |= kernel->fault == NcclFault::blocked_queries;
    communicator_.running.push_back(kernel);
    library().changed.notify_all();
    // NCCL takes another algorithm for a tiny all-reduce than for a bucket.
    if (connected_.insert(kind == "all_reduce" && in.numel() == 1 ? "tiny " + kind : kind).second) {
      library().changed.wait(lock, [&] { return kernel->ended || kernel->error; });
      if (kernel->error) std::rethrow_exception(kernel->error);
    }
    return c10::make_intrusive<Work>(communicator_, kernel, device, std::move(clock));
  }

  Communicator& communicator_;
  std::optional<c10::Stream> stream_;
  std::set<std::string> connected_;
  Messages sends_, receives_;
  std::thread thread_;
};

BackendPtr connect(const StorePtr& store, const lockstep::detail::Membership& member,
                   std::chrono::milliseconds timeout) {
  if (dynamic_cast<c10d::PrefixStore&>(*store).getUnderlyingNonPrefixStore()->check({"exception_dump"}))
    report_fault("the store holds exception_dump, for which PyTorch would end this job in 8 minutes");
  const auto loopback = c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1");
  auto gloo = lockstep::detail::connect_gloo(store, member, loopback, timeout);
  const std::scoped_lock lock(library().mutex);
  return c10::make_intrusive<Nccl>(library().communicators.emplace_back(Communicator{std::move(gloo)}));
}

}  // namespace

void stand_in_for_nccl() { lockstep::detail::nccl_connector = connect; }

void inject(NcclFault fault, const std::string& kind) {
  const std::scoped_lock lock(library().mutex);
  library().injected[kind] = fault;
}

}  // namespace simulator
