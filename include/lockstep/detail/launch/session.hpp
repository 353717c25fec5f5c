#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/launch_options.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/launch/environment.hpp>
#include <lockstep/detail/launch/placement.hpp>
#include <lockstep/detail/launch/signals.hpp>
#include <lockstep/detail/transport/agreement.hpp>
#include <lockstep/detail/transport/backend_channel.hpp>
#include <lockstep/detail/transport/c10d.hpp>
#include <lockstep/detail/transport/channel.hpp>
#include <lockstep/detail/transport/group_access.hpp>
#include <lockstep/detail/transport/group_state.hpp>
#include <lockstep/detail/transport/payloads.hpp>
#include <lockstep/detail/watchdog/job_store.hpp>
#include <lockstep/detail/watchdog/watchdog.hpp>

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>
#include <torch/cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

inline c10::Device choose_device(const LaunchOptions& options, const Membership& member) {
  const int visible = options.device == DeviceChoice::cpu ? 0 : static_cast<int>(torch::cuda::device_count());
  const auto gpu = choose_gpu(options, member, visible);
  // Full determinism needs this set before CUDA starts, which is before any Run. It costs 32 MiB a workspace.
  if (gpu) ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
  return gpu ? c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(*gpu)) : c10::Device(c10::kCPU);
}

/// One rank's connections to a job of several, from the rendezvous to the end.
class Session {
 public:
  /// Collective. Connects the host channel and starts the watchdog, so any later failure reaches all ranks.
  Session(const LaunchOptions& options, const Membership& member) : options_(options), member_(member) {
    auto endpoint = find_rendezvous_endpoint(process_environment, member);
    // NCCL would listen on another interface. Set before there are threads to read the environment.
    if (endpoint.one_host && options.device != DeviceChoice::cpu) ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    state_->rank = member.rank;
    state_->size = member.size;
    const SigpipeBlock no_sigpipe;
    std::string_view advice = "check MASTER_ADDR and MASTER_PORT";
    try {
      const auto connection =
          open_store(endpoint, endpoint.served_by_rank_0 && member.rank == 0, options.start_timeout);
      advice = {};
      store_ = JobStore::rendezvous(connection, member, options.start_timeout);
      advice = "name an interface that reaches the other hosts in GLOO_SOCKET_IFNAME";
      gloo_device_ = open_gloo_device(endpoint, network_interface());
      const auto host = connect_gloo(store_->section("host"), member, gloo_device_, backend_timeout());
      watchdog_ = std::make_shared<Watchdog>(*store_, member, endpoint, state_->activity, options.timeout);
      state_->host_channel = add_channel(host, ChannelId::host);
      watchdog_->start(host);
    } catch (const std::exception& error) {
      fail<GroupError>("launch: rank {} of {} cannot join its job at {}:{}: {}{}{}", member.rank, member.size,
                       endpoint.host, endpoint.port, message_of(error), advice.empty() ? "" : "; ", advice);
    }
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  ~Session() {
    watchdog_->release(!finished_);
    for (const auto& channel : channels_) channel->close();
  }

  /// Collective. Takes this rank's device and share of the cores, and connects the other channels.
  Group open_group() {
    auto group = make_group(state_);
    const ActivityScope scope(group, "launch");
    const auto affinities = group.all_gather(own_affinity());
    member_ = with_local_ranks(member_, affinities);
    state_->local_rank = *member_.local_rank;
    state_->local_size = *member_.local_size;
    if (!process_environment("OMP_NUM_THREADS")) {
      at::set_num_threads(share_of_threads(at::get_num_threads(), member_.rank, affinities));
    }

    state_->device = choose_device(options_, member_);
    const bool nccl = state_->device.is_cuda() && options_.backend != Backend::gloo;
    require_agreement(
        group, {{"device", state_->device.is_cuda() ? "cuda" : "cpu"}, {"backend", nccl ? "nccl" : "gloo"}});
    const SigpipeBlock no_sigpipe;
    if (nccl) {
      connect_gpus();
    } else {
      state_->device_channel = state_->host_channel;
      state_->step_channel = add_channel(
          connect_gloo(store_->section("step"), member_, gloo_device_, backend_timeout()), ChannelId::step);
    }
    return group;
  }

  /// Collective. Waits for the others to finish, and returns whether any was interrupted.
  bool finish(bool interrupted) {
    const ActivityScope scope(make_group(state_), "launch (its body has returned)");
    const auto interruptions =
        all_gather_checked(*state_, "the end of the job", interrupted ? "interrupted" : "");
    for (const auto& backend : nccl_backends_) backend->shutdown();
    watchdog_->stop_watching();
    // Nobody closes a connection until all watchdogs have stopped.
    try {
      host_backend_->barrier()->wait(std::chrono::seconds(5));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first rank to finish disconnects.
    }
    finished_ = true;
    return std::any_of(interruptions.begin(), interruptions.end(),
                       [](const auto& said) { return !said.empty(); });
  }

  /// Ends the job on all ranks, and sees that its cause is printed.
  void abandon(const std::string& failure) { watchdog_->report(failure); }

 private:
  /// Longer than the watchdog's, which can say who is missing.
  std::chrono::milliseconds backend_timeout() const { return options_.timeout + std::chrono::minutes(1); }

  std::string network_interface() const {
    if (!options_.network_interface.empty()) return options_.network_interface;
    const auto names = process_environment("GLOO_SOCKET_IFNAME").value_or("");
    return names.substr(0, names.find(','));
  }

  std::shared_ptr<Channel> add_channel(const BackendPtr& backend, ChannelId id) {
    if (id == ChannelId::host) host_backend_ = backend;
    return channels_.emplace_back(std::make_shared<BackendChannel>(backend, id, watchdog_));
  }

  void connect_gpus() {
    const c10::DeviceGuard on_device(state_->device);
    const auto connect = [&](const std::string& name, ChannelId id) {
      nccl_backends_.push_back(connect_nccl(store_->section(name), member_, backend_timeout()));
      auto channel = add_channel(nccl_backends_.back(), id);
      // NCCL connects on first use. If it cannot, that should be an error of the start.
      const auto probe = at::zeros({1}, state_->device);
      channel->all_reduce(probe).wait();
      probe.cpu();
      return channel;
    };
    state_->device_channel = connect("device", ChannelId::device);
    state_->step_channel = connect("step", ChannelId::step);
  }

  LaunchOptions options_;
  Membership member_;
  std::shared_ptr<GroupState> state_ = std::make_shared<GroupState>();
  std::optional<JobStore> store_;
  GlooDevice gloo_device_;
  BackendPtr host_backend_;
  std::vector<BackendPtr> nccl_backends_;
  std::shared_ptr<Watchdog> watchdog_;
  std::vector<std::shared_ptr<BackendChannel>> channels_;
  bool finished_ = false;
};

}  // namespace lockstep::detail
