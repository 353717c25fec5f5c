#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/launch_options.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/device/accelerator.hpp>
#include <lockstep/detail/device/streams.hpp>
#include <lockstep/detail/launch/environment.hpp>
#include <lockstep/detail/launch/gpu_exits.hpp>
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
#include <sys/resource.h>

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
  const auto gpu = choose_gpu(options, member, options.device == DeviceChoice::cpu ? 0 : gpu_count());
  return gpu ? gpu_at(*gpu) : c10::Device(c10::kCPU);
}

/// Gloo connects every pair of ranks on each channel, and the usual soft limit is 1024 files.
inline void make_room_for_sockets(int ranks) {
  const auto wanted = 4 * static_cast<rlim_t>(ranks) + 512;
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(wanted, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

/// One rank's connections to a job of several, from the rendezvous to the end.
class Session {
 public:
  /// Collective. Connects the host channel and starts the watchdog, so any later failure reaches all ranks.
  Session(const LaunchOptions& options, const Membership& member) : options_(options), member_(member) {
    auto endpoint = find_rendezvous_endpoint(process_environment, member);
    // Set before there are threads to read the environment.
    const std::string interface = endpoint.one_host ? "lo" : options.network_interface;
    if (!interface.empty() && options.device != DeviceChoice::cpu)
      ::setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), 0);
    make_room_for_sockets(member.size);
    state_->rank = member.rank;
    state_->size = member.size;
    const SigpipeBlock no_sigpipe;
    std::string_view advice = "check MASTER_ADDR and MASTER_PORT";
    try {
      const auto connection =
          open_store(endpoint, endpoint.served_by_rank_0 && member.rank == 0, options.start_timeout);
      advice = {};
      if (member.rank == 0) forget_earlier_nccl_error(*connection);
      store_ = JobStore::rendezvous(connection, member, options.start_timeout);
      advice = "name an interface that reaches the other hosts in GLOO_SOCKET_IFNAME";
      gloo_device_ = open_gloo_device(endpoint, network_interface());
      const auto host = connect_gloo(store_->section("host"), member, gloo_device_, backend_timeout());
      watchdog_ = std::make_shared<Watchdog>(*store_, member, endpoint, state_->activity, options.timeout,
                                             options.start_timeout);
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
    if (!nccl_backends_.empty() && !closed_nccl_) skip_static_destructors();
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
    require_agreement(group, {{"device", device_kind(state_->device)}});
    const bool nccl = agree_on_nccl(group);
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
    // A shutdown would wait for good for buckets that some ranks never sent.
    const bool must_abort = state_->step_channel_is_uneven && !nccl_backends_.empty();
    if (!must_abort) {
      for (const auto& backend : nccl_backends_) backend->shutdown();
      closed_nccl_ = true;
    }
    watchdog_->stop_watching();
    // Nobody closes a connection until all watchdogs have stopped.
    try {
      host_backend_->barrier()->wait(std::chrono::seconds(5));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first rank to finish disconnects.
    }
    if (must_abort) {
      for (const auto& abort : start_aborts(nccl_backends_)) abort.wait_for(std::chrono::seconds(5));
    }
    finished_ = true;
    return std::any_of(interruptions.begin(), interruptions.end(),
                       [](const auto& said) { return !said.empty(); });
  }

  /// Ends the job on all ranks, and sees that its cause is printed.
  void abandon(const std::string& failure) { watchdog_->report(failure); }

 private:
  /// Longer than the watchdog's, which can say who is missing.
  std::chrono::milliseconds backend_timeout() const {
    return std::max(options_.timeout, options_.start_timeout) + std::chrono::minutes(1);
  }

  std::string network_interface() const {
    if (!options_.network_interface.empty()) return options_.network_interface;
    const auto names = process_environment("GLOO_SOCKET_IFNAME").value_or("");
    return names.substr(0, names.find(','));
  }

  std::shared_ptr<Channel> add_channel(const BackendPtr& backend, ChannelId id) {
    if (id == ChannelId::host) host_backend_ = backend;
    return channels_.emplace_back(std::make_shared<BackendChannel>(backend, id, watchdog_));
  }

  /// Collective. An automatic choice falls to Gloo if any rank cannot use NCCL.
  bool agree_on_nccl(const Group& group) const {
    const bool wanted = !state_->device.is_cpu() && options_.backend != Backend::gloo;
    require_agreement(group, {{"backend", wanted ? "nccl" : "gloo"}});
    if (!wanted) return false;
    // NCCL takes that variable for the host's name.
    const auto host = process_environment("NCCL_HOSTID").value_or(own_affinity().host.data());
    auto obstacle = obstacle_to_nccl(group.all_gather(host + '/' + gpu_identity(state_->device)));
    if (nccl_connector == nullptr) obstacle = "this LibTorch has no NCCL";
    if (!obstacle) return true;
    require(options_.backend == Backend::automatic,
            "launch: backend is nccl, but {}; mend that, or use Backend::gloo", *obstacle);
    if (group.is_main())
      warn(
          "launch: {}, so the ranks share GPUs over Gloo, which is slower; to choose that, use Backend::gloo",
          *obstacle);
    return false;
  }

  void connect_gpus() {
    const c10::DeviceGuard on_device(state_->device);
    const ActivityScope scope(make_group(state_), nccl_start_activity);
    const auto connect = [&](const std::string& name, ChannelId id) {
      nccl_backends_.push_back(nccl_connector(store_->section(name), member_, backend_timeout()));
      auto channel = add_channel(nccl_backends_.back(), id);
      // NCCL connects on first use. If it cannot, that should be an error of the start.
      const auto probe = at::zeros({1}, state_->device);
      channel->all_reduce(probe).wait();
      wait_for_device(state_->device);
      channel->require_sound();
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
  bool closed_nccl_ = false;
};

}  // namespace lockstep::detail
