#include "support/process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

namespace support {
namespace {

std::vector<char*> pointers_to(Arguments& strings) {
  std::vector<char*> pointers;
  for (auto& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

Arguments environment_with(const std::map<std::string, std::string>& added) {
  Arguments entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!added.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : added) entries.push_back((name + "=").append(value));
  return entries;
}

}  // namespace

Process::Process(const Arguments& command, const ProcessOptions& options)
    : deadline_(std::chrono::steady_clock::now() + options.time_limit) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  const auto log = directory_ / "output";
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);

  // A shell's background jobs ignore SIGINT, and children would inherit that.
  sigset_t all_signals;
  sigfillset(&all_signals);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);

  auto arguments = command;
  auto environment = environment_with(options.environment);
  const int error = posix_spawnp(&id_, command.at(0).c_str(), &files, &attributes,
                                 pointers_to(arguments).data(), pointers_to(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::runtime_error("cannot start " + command[0] + ": " + std::strerror(error));
}

// The child is reaped only here, so its id cannot pass to another process while this object uses it.
Process::~Process() {
  ::kill(-id_, SIGKILL);
  ::waitpid(id_, nullptr, 0);
}

bool Process::running() {
  siginfo_t info{};
  if (!status_ && ::waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid == id_) {
    status_ = info.si_code == CLD_EXITED ? info.si_status : 128 + info.si_status;
  }
  return !status_;
}

std::string Process::output() const { return read_file(directory_ / "output"); }

bool Process::wait_until(const std::function<bool()>& condition) {
  while (!condition()) {
    if (!running()) return condition();
    if (std::chrono::steady_clock::now() > deadline_) {
      throw std::runtime_error("a process passed its time limit. Its output:\n" + output());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

Outcome Process::wait() {
  wait_until([] { return false; });
  return {*status_, output()};
}

Outcome run(const Arguments& command, const ProcessOptions& options) {
  return Process(command, options).wait();
}

std::string run_ok(const Arguments& command, const ProcessOptions& options) {
  auto [status, output] = run(command, options);
  if (status != 0)
    throw std::runtime_error(command[0] + " exited with " + std::to_string(status) + ":\n" + output);
  return output;
}

std::string example(const std::string& name) { return std::string(LOCKSTEP_EXAMPLES_DIR "/") + name; }

std::string peer(const std::string& name) {
  const char* folder = std::getenv("LOCKSTEP_PEERS");
  const auto program = std::filesystem::path(folder != nullptr ? folder : LOCKSTEP_PEERS) / name;
  if (program.has_parent_path() && std::filesystem::exists(program)) return program;
  return name == "python" ? "python3" : name;
}

std::filesystem::path source_path(const std::filesystem::path& relative) {
  return LOCKSTEP_SOURCE_DIR / relative;
}

}  // namespace support
