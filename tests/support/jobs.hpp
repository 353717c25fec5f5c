#pragma once

#include <lockstep/comm/detail/sockets.hpp>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "support/process.hpp"

namespace support {

/// A loopback port that was free a moment ago.
inline std::string free_port() {
  const auto socket = lockstep::detail::listen_on_loopback(0);
  ::close(socket.descriptor);
  return std::to_string(socket.port);
}

/// The parent of a process, or 0 if it has ended.
inline pid_t parent_of(pid_t id) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(id) + "/stat"), line);
  std::istringstream after_name(line.substr(line.rfind(')') + 1));
  char state = 'Z';
  pid_t parent = 0;
  after_name >> state >> parent;
  return state == 'Z' ? 0 : parent;
}

inline std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const auto id = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (id > 0 && parent_of(id) == parent) children.push_back(id);
  }
  return children;
}

inline std::vector<pid_t> children_of(const Process& parent) { return children_of(parent.id()); }

/// Whether all these processes end within the time.
inline bool all_end(const std::vector<pid_t>& ids, std::chrono::seconds limit = std::chrono::seconds(10)) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  for (const auto id : ids) {
    while (parent_of(id) != 0) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
  return true;
}

/// What srun sets for a task of a step on this host.
inline ProcessOptions slurm_task(int rank, int size, const std::string& port) {
  return {.environment = {{"SLURM_JOB_ID", "4711"},
                          {"SLURM_STEP_ID", "0"},
                          {"SLURM_PROCID", std::to_string(rank)},
                          {"SLURM_LOCALID", std::to_string(rank)},
                          {"SLURM_NTASKS", std::to_string(size)},
                          {"SLURM_STEP_NUM_TASKS", std::to_string(size)},
                          {"SLURM_STEP_NUM_NODES", "1"},
                          {"SLURM_STEP_NODELIST", "localhost"},
                          {"MASTER_PORT", port}}};
}

}  // namespace support
