// Everything that names one of c10d's stores or backends, or differs between versions of LibTorch.
#pragma once

#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/sockets.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#ifndef USE_C10D_GLOO
#error "lockstep needs a LibTorch with Gloo. Link lockstep::torch, which defines USE_C10D_GLOO if it has it."
#endif

// From 2.16 on, LibTorch has only its second backend for NCCL.
#if defined(USE_C10D_NCCL) && __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#define LOCKSTEP_NCCL_BACKEND c10d::ProcessGroupNCCL
#elif defined(USE_C10D_NCCL)
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#define LOCKSTEP_NCCL_BACKEND c10d::nccl2::ProcessGroupNCCL
#endif

namespace lockstep::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using GlooDevice = std::shared_ptr<gloo::transport::Device>;

/// Nothing if this host knows its own name only as loopback, and so cannot tell where the others will call.
inline std::optional<std::string> address_to_serve(const Endpoint& endpoint) {
  if (endpoint.one_host) return loopback_address;
  const auto address = own_address_towards(endpoint.host, std::max(endpoint.port, 1));
  return address && !address->starts_with("127.") && address != "::1" ? address : std::nullopt;
}

/// Connects to the store at `endpoint`, after starting it if `serve`. Port 0 then becomes the one taken.
inline StorePtr open_store(Endpoint& endpoint, bool serve, std::chrono::milliseconds timeout) {
  c10d::TCPStoreOptions options;
  options.isServer = serve;
  options.waitWorkers = false;
  options.timeout = timeout;
  if (const auto address = serve ? address_to_serve(endpoint) : std::nullopt) {
    const auto socket = listen_on(*address, endpoint.port);
    options.masterListenFd = socket.descriptor;
    endpoint.port = socket.port;
  }
  options.port = static_cast<std::uint16_t>(endpoint.port);
  auto store = c10::make_intrusive<c10d::TCPStore>(endpoint.host, options);
  endpoint.port = store->getPort();
  return store;
}

inline StorePtr with_prefix(const std::string& prefix, const StorePtr& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

/// Threads that start while this lives do not preempt others when they wake. Gloo's network thread spins
/// while a sender holds a connection's lock. With no core to spare it would preempt that very sender, and
/// a collective of 0.3 ms would take a whole time slice, 4 ms.
class WithoutPreemption {
 public:
  WithoutPreemption() : changed_(::sched_getscheduler(0) == SCHED_OTHER && set_policy(SCHED_BATCH)) {}
  WithoutPreemption(const WithoutPreemption&) = delete;
  WithoutPreemption& operator=(const WithoutPreemption&) = delete;
  ~WithoutPreemption() {
    if (changed_) set_policy(SCHED_OTHER);
  }

 private:
  static bool set_policy(int policy) {
    const sched_param no_priority{};
    return ::sched_setscheduler(0, policy, &no_priority) == 0;
  }

  bool changed_;
};

/// Gloo's end of the network, with its one thread. Without a named interface it takes the one that leads
/// to the rendezvous endpoint.
inline GlooDevice open_gloo_device(const Endpoint& endpoint, const std::string& network_interface) {
  using Gloo = c10d::ProcessGroupGloo;
  const WithoutPreemption for_its_thread;
  if (endpoint.one_host) return Gloo::createDeviceForHostname(loopback_address);
  if (!network_interface.empty()) return Gloo::createDeviceForInterface(network_interface);
  if (is_loopback(endpoint.host)) return Gloo::createDefaultDevice();
  const auto address = own_address_towards(endpoint.host, endpoint.port);
  return address ? Gloo::createDeviceForHostname(*address) : Gloo::createDefaultDevice();
}

inline BackendPtr connect_gloo(const StorePtr& store, const Membership& member, const GlooDevice& device,
                               std::chrono::milliseconds timeout) {
  auto options = c10d::ProcessGroupGloo::Options::create(timeout);
  options->devices = {device};
  options->threads = 1;  // Keeps collectives in order, as on NCCL.
  return c10::make_intrusive<c10d::ProcessGroupGloo>(store, member.rank, member.size, options);
}

using NcclConnector = BackendPtr (*)(const StorePtr&, const Membership&, std::chrono::milliseconds timeout);

#ifdef LOCKSTEP_NCCL_BACKEND
inline BackendPtr connect_nccl(const StorePtr& store, const Membership& member,
                               std::chrono::milliseconds timeout) {
  // Streams of this priority are not in the pool that programs draw from, and overlap better.
  auto options = LOCKSTEP_NCCL_BACKEND::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = timeout;
  return c10::make_intrusive<LOCKSTEP_NCCL_BACKEND>(store, member.rank, member.size, options);
}
#else
inline constexpr NcclConnector connect_nccl = nullptr;
#endif

/// Null if this LibTorch has no NCCL. The tests put a stand-in here.
inline constinit NcclConnector nccl_connector = connect_nccl;

inline bool is_gloo(const c10d::Backend& backend) {
  return backend.getBackendName() == c10d::GLOO_BACKEND_NAME;
}

/// Call before there are threads to read the environment. PyTorch's own watchdog would otherwise end the
/// process on an error of NCCL's, before the cause is known. torchrun asks for that by default, so it is
/// overwritten.
inline void leave_nccl_errors_to_us() { ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", 1); }

/// The second backend makes its communicator here, and the first in its first collective.
inline void bind_nccl(c10d::Backend& nccl, c10::Device gpu) {
  if (nccl.getBackendName() == "nccl2") nccl.setBoundDeviceId(gpu);
}

/// The second backend notes NCCL's errors on the communicator, and not on the collectives that wait.
inline std::optional<std::string> error_of(c10d::Backend& backend) {
  if (is_gloo(backend) || backend.getError() == c10d::ErrorType::SUCCESS) return std::nullopt;
  return "NCCL error in its communicator; NCCL_DEBUG=WARN shows which";
}

/// After an error of NCCL's, PyTorch leaves this key in the store, and ends any job that finds it there 8
/// minutes later. torchrun keeps its store over restarts.
inline void forget_earlier_nccl_error(c10d::Store& unprefixed) { unprefixed.deleteKey("exception_dump"); }

/// Blocks until the connection to `peer` closes, or `timeout` ends. No rank ever sends what it asks for.
inline void wait_for_disconnect(c10d::Backend& gloo, int peer, std::chrono::milliseconds timeout) noexcept {
  try {
    std::vector<at::Tensor> buffer{at::empty({1}, at::kByte)};
    gloo.recv(buffer, peer, 0)->wait(timeout);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the only way that the wait ends.
  }
}

/// Closes a backend's connections, so that whatever waits on them, here or on other ranks, fails.
inline void abort_backend(c10d::Backend& backend) {
  if (!is_gloo(backend)) return backend.abort();
  // Gloo has no abort, but closes all its connections when a receive on an open one times out.
  for (int peer = 0; peer < backend.getSize(); ++peer) {
    if (peer != backend.getRank()) wait_for_disconnect(backend, peer, std::chrono::milliseconds(1));
  }
}

/// Each on a thread of its own: NCCL's abort waits for the kernels of the other communicators, and can block
/// for good. The futures tell when they are done, and can be dropped.
inline std::vector<std::future<void>> start_aborts(const std::vector<BackendPtr>& backends) {
  std::vector<std::future<void>> aborts;
  for (const auto& backend : backends) {
    std::packaged_task<void()> task([backend] { abort_backend(*backend); });
    aborts.push_back(task.get_future());
    std::thread(std::move(task)).detach();
  }
  return aborts;
}

/// An all-to-all for NCCL. PyTorch's own sends empty messages too, for which NCCL connects every pair of
/// ranks.
inline WorkPtr start_sends_and_receives(c10d::Backend& nccl, const at::Tensor& out, const at::Tensor& in,
                                        const std::vector<std::int64_t>& out_splits,
                                        const std::vector<std::int64_t>& in_splits) {
  nccl.startCoalescing();
  std::int64_t sent = 0, received = 0;
  for (int peer = 0; peer < nccl.getSize(); ++peer) {
    // With no message at all there would be no work to wait for.
    const bool is_self = peer == nccl.getRank();
    if (is_self || in_splits[peer] > 0) {
      std::vector message{in.narrow(0, std::exchange(sent, sent + in_splits[peer]), in_splits[peer])};
      nccl.send(message, peer, 0);
    }
    if (is_self || out_splits[peer] > 0) {
      std::vector message{
          out.narrow(0, std::exchange(received, received + out_splits[peer]), out_splits[peer])};
      nccl.recv(message, peer, 0);
    }
  }
  return nccl.endCoalescing();
}

// These two collectives were renamed after 2.10. Templates, so that only the name in use must exist.

template <class Backend>
WorkPtr start_all_gather(Backend& backend, at::Tensor& out, at::Tensor& in) {
  if constexpr (requires { backend.all_gather_single(out, in); }) {
    return backend.all_gather_single(out, in);
  } else {
    return backend._allgather_base(out, in);
  }
}

template <class Backend>
WorkPtr start_all_to_all(Backend& backend, at::Tensor& out, at::Tensor& in,
                         std::vector<std::int64_t>& out_splits, std::vector<std::int64_t>& in_splits) {
  if constexpr (requires { backend.all_to_all_single(out, in, out_splits, in_splits); }) {
    return backend.all_to_all_single(out, in, out_splits, in_splits);
  } else {
    return backend.alltoall_base(out, in, out_splits, in_splits);
  }
}

}  // namespace lockstep::detail
