#pragma once

#include <unistd.h>
#include <lockstep/comm/detail/activity.hpp>
#include <lockstep/comm/detail/backend_channel.hpp>
#include <lockstep/comm/detail/c10d.hpp>
#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/detail/job_store.hpp>
#include <lockstep/comm/detail/overlap_vote.hpp>
#include <lockstep/comm/detail/payloads.hpp>
#include <lockstep/comm/detail/placement.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/detail/watchdog.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/job_size.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

// How a process ends after its GPU or NCCL has failed.

inline std::string current_exception_message() {
  try {
    throw;
  } catch (const std::exception& error) {
    return message_of(error);
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

[[noreturn]] inline void exit_at_once(int status) {
  std::fflush(nullptr);
  std::_Exit(status);
}

/// Static destructors would unload CUDA under communicators that are still alive, or being aborted.
inline void skip_static_destructors() {
  ::on_exit([](int status, void*) { exit_at_once(status); }, nullptr);
}

/// After an error of the device, LibTorch's own threads and destructors throw where nothing can catch. While
/// this lives, that is reported, and ends the process with status 1.
class TerminateReport {
 public:
  explicit TerminateReport(std::function<void(const std::string&)> report) {
    current_report = std::move(report);
    earlier_handler = std::set_terminate([] {
      if (!std::current_exception()) return earlier_handler();
      current_report(current_exception_message());
      exit_at_once(EXIT_FAILURE);
    });
  }
  TerminateReport(const TerminateReport&) = delete;
  TerminateReport& operator=(const TerminateReport&) = delete;
  ~TerminateReport() { std::set_terminate(earlier_handler); }

 private:
  static inline std::function<void(const std::string&)> current_report;
  static inline std::terminate_handler earlier_handler = nullptr;
};

struct SessionOptions : LaunchOptions {
  bool may_exit = true;
  std::optional<int> gpu{};  ///< None: by the local rank.
};

inline c10::Device choose_device(const SessionOptions& options, const Membership& member) {
  const int visible = options.device == DeviceChoice::cpu ? 0 : gpu_count();
  require(!options.gpu || (*options.gpu >= 0 && *options.gpu < visible),
          "connect: gpu is {}, but {} may be used; give a lower one, or leave it out",
          options.gpu.value_or(0), visible);
  const auto gpu = options.gpu ? options.gpu : choose_gpu(options, member, visible);
  return gpu ? gpu_at(*gpu) : c10::Device(c10::kCPU);
}

/// One rank's connections to a job of several, from the rendezvous to the end.
class Session {
 public:
  /// Collective. Connects the host channel and starts the watchdog, so any later failure reaches all ranks.
  /// `connection` is the store at `endpoint`, if this rank already serves it.
  Session(SessionOptions options, const Membership& member, const Endpoint& endpoint,
          StorePtr connection = {})
      : options_(std::move(options)), member_(member) {
    // Set before there are threads to read the environment.
    const std::string interface = endpoint.one_host ? "lo" : options_.network_interface;
    if (options_.device != DeviceChoice::cpu && gpu_count() > 0) {
      if (!interface.empty()) ::setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), 0);
      leave_nccl_errors_to_us();
    }
    make_room_for_sockets(member);
    state_->rank = member.rank;
    state_->size = member.size;
    const SigpipeBlock no_sigpipe;
    std::string_view advice = member.launcher == Launcher::host
                                  ? "set address to one of rank 0's that this host reaches"
                                  : "check MASTER_ADDR and MASTER_PORT";
    try {
      if (!connection) connection = reach_store(endpoint);
      advice = endpoint.one_host && !member.local_size ? "MASTER_ADDR is a loopback address, so only this "
                                                         "host was awaited. For several, set LOCAL_WORLD_SIZE"
                                                       : "";
      if (member.rank == 0) forget_earlier_nccl_error(*connection);
      store_ = JobStore::rendezvous(connection, member, options_.start_timeout, patience(),
                                    [&](const std::string& missing) { tell_of_wait(missing, endpoint); });
      advice = "name an interface that reaches the other hosts in GLOO_SOCKET_IFNAME";
      gloo_device_ =
          open_gloo_device(endpoint, named_interface(process_environment, options_.network_interface));
      const auto host = connect_gloo(store_->section("host"), member, gloo_device_, backend_timeout());
      watchdog_ = std::make_shared<Watchdog>(
          *store_, member, endpoint, state_->activity,
          Watchdog::Options{options_.timeout, options_.start_timeout, options_.main_first_timeout,
                            options_.silence_timeout, options_.may_exit});
      state_->host_channel = add_channel(host, ChannelId::host);
      watchdog_->start(host);
    } catch (const std::exception& error) {
      fail<GroupError>("{}: rank {} of {} cannot join its job at {}:{}: {}{}{}",
                       member.launcher == Launcher::host ? "connect" : "launch", member.rank, member.size,
                       endpoint.host, endpoint.port, message_of(error), advice.empty() ? "" : "; ", advice);
    }
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  ~Session() {
    joined_job_size = 0;
    if (!nccl_backends_.empty() && !closed_nccl_ && options_.may_exit) skip_static_destructors();
    watchdog_->release(!finished_);
    for (const auto& channel : channels_) channel->close();
  }

  /// Collective. Takes this rank's device and share of the cores, and connects the other channels.
  Group open_group() {
    auto group = make_group(state_);
    const ActivityScope scope(group, "launch");
    const auto affinities = group.all_gather(own_affinity());
    require_own_processes(group);
    joined_job_size = group.size();
    state_->hosts = Hosts(group.all_gather(network_identity()));
    member_ = with_local_ranks(member_, affinities, state_->hosts,
                               group.all_gather(member_.local_rank.value_or(-1)));
    state_->local_rank = *member_.local_rank;
    state_->local_size = *member_.local_size;
    if (member_.launcher != Launcher::host && !process_environment("OMP_NUM_THREADS")) {
      at::set_num_threads(share_of_threads(at::get_num_threads(), member_.rank, affinities));
    }

    succeed_together(group, [&] { state_->device = choose_device(options_, member_); });
    require_agreement(group, {{"device", device_kind(state_->device)}});
    const bool nccl = agree_on_nccl(group);
    const SigpipeBlock no_sigpipe;
    const auto over_gloo = [&](const std::string& name, ChannelId id) {
      return add_channel(connect_gloo(store_->section(name), member_, gloo_device_, backend_timeout()), id);
    };
    if (nccl) {
      state_->overlap_vote = std::make_shared<OverlapVote>(over_gloo("vote", ChannelId::vote), member_.size);
      connect_gpus();
    } else {
      state_->device_channel = state_->host_channel;
      state_->step_channel = over_gloo("step", ChannelId::step);
    }
    return group;
  }

  /// Collective. Waits for the others to finish, and returns whether any was interrupted.
  bool finish(bool interrupted) {
    const ActivityScope scope(make_group(state_), member_.launcher == Launcher::host
                                                      ? "the closing of its connection"
                                                      : "launch (its body has returned)");
    const auto interruptions =
        all_gather_checked(*state_, "the end of the job", interrupted ? "interrupted" : "");
    for (const auto& backend : nccl_backends_) backend->shutdown();
    closed_nccl_ = true;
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
  /// Collective. Threads share the default generators, so their random numbers would depend on timing.
  static void require_own_processes(const Group& group) {
    static const auto image = std::random_device()();
    const auto processes =
        group.all_gather(fmt::format("{} {} {}", own_affinity().host.data(), ::getpid(), image));
    require<UsageError>(std::set(processes.begin(), processes.end()).size() == processes.size(),
                        "connect: two ranks are threads of one process, and would mix their random numbers; "
                        "give each rank a process");
  }

  /// Longer than the watchdog's, which can say who is missing.
  std::chrono::milliseconds backend_timeout() const {
    return std::max({options_.timeout, options_.start_timeout, options_.main_first_timeout}) +
           std::chrono::minutes(1);
  }

  /// How long a start may take before a notice is printed.
  std::chrono::milliseconds patience() const {
    return std::min<std::chrono::milliseconds>(options_.start_timeout / 2, std::chrono::seconds(10));
  }

  void tell_of_wait(const std::string& missing, const Endpoint& endpoint) const {
    if (member_.launcher == Launcher::local) return;
    note("this is rank {} of {}, by {}, and it is waiting for {} at {}:{}", member_.rank, member_.size,
         member_.source, missing, endpoint.host, endpoint.port);
  }

  StorePtr reach_store(const Endpoint& endpoint) const {
    auto opening = std::async(std::launch::async, [&] {
      auto taken = endpoint;
      return open_store(taken, endpoint.served_by_rank_0 && member_.rank == 0, options_.start_timeout);
    });
    if (opening.wait_for(patience()) == std::future_status::timeout)
      tell_of_wait(endpoint.served_by_rank_0 ? "rank 0" : "its launcher", endpoint);
    return opening.get();
  }

  std::shared_ptr<BackendChannel> add_channel(const BackendPtr& backend, ChannelId id) {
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
      channel->bind_to(state_->device);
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

  SessionOptions options_;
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
