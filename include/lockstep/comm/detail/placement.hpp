// Which GPU and how many cores a rank takes on its host.
#pragma once

#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/hosts.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/require.hpp>

#include <fmt/format.h>

#include <malloc.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The host and the cores that a rank may run on.
struct RankAffinity {
  std::array<char, 256> host{};
  cpu_set_t cores{};
};

inline RankAffinity own_affinity() {
  RankAffinity affinity;
  ::gethostname(affinity.host.data(), affinity.host.size() - 1);
  ::sched_getaffinity(0, sizeof(affinity.cores), &affinity.cores);
  return affinity;
}

/// A text that is equal for two processes if they share their loopback interface.
inline std::string network_identity() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  std::error_code ignored;
  return fmt::format("{} {} {}", own_affinity().host.data(), boot,
                     std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

/// Fills in what the launcher did not say, and counts again if it gave two ranks of a host one number, as
/// torchrun's --virtual-local-rank does. `given` are the local ranks of all ranks, negative where unknown.
inline Membership with_local_ranks(Membership member, const std::vector<RankAffinity>& affinities,
                                   const Hosts& hosts, const std::vector<int>& given) {
  const auto& own_host = hosts.ranks_on(hosts.host_of(member.rank));
  std::set<int> taken;
  if (std::ranges::any_of(own_host,
                          [&](int rank) { return given[rank] >= 0 && !taken.insert(given[rank]).second; })) {
    member.local_rank = static_cast<int>(std::ranges::find(own_host, member.rank) - own_host.begin());
    member.local_size = static_cast<int>(own_host.size());
  }
  const auto is_neighbour = [&](const RankAffinity& affinity) {
    return affinity.host == affinities[member.rank].host;
  };
  if (!member.local_rank) {
    member.local_rank =
        static_cast<int>(std::count_if(affinities.begin(), affinities.begin() + member.rank, is_neighbour));
  }
  if (!member.local_size) {
    const auto neighbours =
        static_cast<int>(std::count_if(affinities.begin(), affinities.end(), is_neighbour));
    member.local_size = std::max(neighbours, *member.local_rank + 1);
  }
  return member;
}

/// Divides the threads that a process would take alone among the ranks that may run on its cores.
/// A rank that the launcher has pinned to cores of its own keeps them all.
inline int share_of_threads(int threads_alone, int rank, const std::vector<RankAffinity>& affinities) {
  const auto& mine = affinities[rank];
  const auto sharing = std::count_if(affinities.begin(), affinities.end(), [&](const RankAffinity& affinity) {
    cpu_set_t common;
    CPU_AND(&common, &affinity.cores, &mine.cores);
    return affinity.host == mine.host && CPU_COUNT(&common) > 0;
  });
  return std::max(1,
                  std::min(threads_alone, CPU_COUNT(&mine.cores)) / std::max(1, static_cast<int>(sharing)));
}

/// The index of this rank's GPU among the `visible` ones, or nothing for the CPU.
inline std::optional<int> choose_gpu(const LaunchOptions& options, const Membership& member, int visible) {
  if (options.device == DeviceChoice::cpu) return std::nullopt;
  if (visible == 0) {
    require(
        options.device != DeviceChoice::cuda && options.backend != Backend::nccl,
        "launch: {}, but LibTorch sees no GPU; use the CPU, or check the driver, CUDA_VISIBLE_DEVICES and "
        "that this LibTorch has CUDA",
        options.device == DeviceChoice::cuda ? "device is cuda" : "backend is nccl");
    return std::nullopt;
  }
  return member.local_rank.value_or(0) % visible;
}

/// Why the job cannot use NCCL, if it cannot. `gpus` tell each rank's apart: their number does not, since a
/// scheduler can show each rank its own alone.
inline std::optional<std::string> obstacle_to_nccl(const std::vector<std::string>& gpus) {
  std::map<std::string, std::size_t> owners;
  for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
    const auto owner = owners.try_emplace(gpus[rank], rank).first->second;
    if (owner != rank)
      return fmt::format("ranks {} and {} have the same GPU, and NCCL needs a GPU for each", owner, rank);
  }
  return std::nullopt;
}

/// Gloo connects every pair of ranks on each channel, rank 0 serves the store, and the usual soft limit is
/// 1024 files.
inline void make_room_for_sockets(const Membership& member) {
  const auto needed = 3 * static_cast<rlim_t>(member.size) + 64;
  const auto wanted = needed + 1024;
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(wanted, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur < needed && member.rank == 0)
    warn("{} ranks can take {} open files each, but the hard limit is {}; raise it (ulimit -Hn)", member.size,
         needed, limit.rlim_max);
}

/// Every micro-batch frees its activations and gradients. By default glibc hands large blocks back to the
/// system, and the next micro-batch takes a page fault for every 4 KiB of them.
inline void keep_freed_memory() {
#ifdef __GLIBC__
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

inline void validate_launch(const LaunchOptions& options, const char* who = "launch") {
  require(options.nproc >= 1 && options.nproc <= 1024, "launch: nproc is {}; give 1 to 1024", options.nproc);
  require(options.restarts >= 0, "launch: restarts is {}; give 0 or more", options.restarts);
  for (const auto& [name, limit] :
       {std::pair("timeout", options.timeout), std::pair("start_timeout", options.start_timeout),
        std::pair("main_first_timeout", options.main_first_timeout),
        std::pair("silence_timeout", options.silence_timeout)}) {
    require(limit.count() > 0 && limit <= std::chrono::years(1),
            "{}: {} is {} ms; give more than 0, and a year at most", who, name, limit.count());
  }
  require(options.device != DeviceChoice::cpu || options.backend != Backend::nccl,
          "{}: backend is nccl but device is cpu; use Backend::gloo or DeviceChoice::cuda", who);
}

}  // namespace lockstep::detail
