// The entry point of the LibTorch tests: Catch2, or one of the programs that a test started.
#include <lockstep/comm/launch.hpp>

#include <dlfcn.h>
#include <netdb.h>
#include <catch2/catch_session.hpp>

#include "support/ranks.hpp"

namespace support {
namespace {

constexpr std::string_view program_flag = "--program";

std::map<std::string, std::function<int(int, char**, const Json&)>>& programs() {
  static std::map<std::string, std::function<int(int, char**, const Json&)>> by_name;
  return by_name;
}

void add_program(const std::string& name, std::function<int(int, char**, const Json&)> program) {
  if (!programs().emplace(name, std::move(program)).second) throw std::logic_error("two programs: " + name);
}

Arguments command_for(const std::string& name, const Json& arguments) {
  return {std::filesystem::read_symlink("/proc/self/exe"), std::string(program_flag), name, arguments.dump()};
}

std::filesystem::path result_file(const std::filesystem::path& results, int rank) {
  return results / fmt::format("{}.json", rank);
}

/// NCCL takes several ranks on one GPU only if it believes that they are on different hosts.
void pass_for_own_host() {
  if (std::getenv("LOCKSTEP_TEST_NCCL_ON_SHARED_GPU") != nullptr)
    ::setenv("NCCL_HOSTID", fmt::format("host-{}", ::getpid()).c_str(), 1);
}

}  // namespace

RankProgram::RankProgram(std::string name, Body body) : name_(std::move(name)) {
  add_program(name_, [body](int argc, char** argv, const Json& job) {
    const auto& arguments = job.at("arguments");
    lockstep::LaunchOptions options{.nproc = job.at("ranks").get<int>(), .device = device_choice()};
    if (std::getenv("NCCL_HOSTID") == nullptr && device().is_cuda() &&
        options.nproc > static_cast<int>(torch::cuda::device_count()))
      options.backend = lockstep::Backend::gloo;
    options.timeout = std::chrono::milliseconds(arguments.value("timeout_ms", 120'000));
    return lockstep::launch(argc, argv, options, [&](lockstep::Group& group) {
      const auto result = body(group, arguments).dump();
      write_file(result_file(job.at("results").get<std::string>(), group.rank()), result);
    });
  });
}

Arguments RankProgram::command(int ranks, const Json& arguments, const std::filesystem::path& results) const {
  return command_for(name_, {{"ranks", ranks}, {"arguments", arguments}, {"results", results.string()}});
}

std::vector<Json> RankProgram::read_results(int ranks, const std::filesystem::path& results) {
  std::vector<Json> by_rank;
  by_rank.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    by_rank.push_back(Json::parse(read_file(result_file(results, rank))));
  return by_rank;
}

std::vector<Json> RankProgram::run(int ranks, const Json& arguments, const ProcessOptions& options) const {
  const TempDir results;
  run_ok(command(ranks, arguments, results.path()), options);
  return read_results(ranks, results.path());
}

MainProgram::MainProgram(std::string name, Body body) : name_(std::move(name)) { add_program(name_, body); }

Arguments MainProgram::command(const Json& arguments) const { return command_for(name_, arguments); }

c10::Device device() {
  const char* name = std::getenv("LOCKSTEP_TEST_DEVICE");
  const bool gpu = (name != nullptr && std::string_view(name) == "cuda") ||
                   std::getenv("LOCKSTEP_SIMULATED_GPUS") != nullptr;
  return gpu ? c10::Device(c10::kCUDA, 0) : c10::Device(c10::kCPU);
}

lockstep::DeviceChoice device_choice() {
  return device().is_cpu() ? lockstep::DeviceChoice::cpu : lockstep::DeviceChoice::cuda;
}

}  // namespace support

// Each of c10d's connections looks up the name of its address, for messages. Tests need ask no name server.
extern "C" int getnameinfo(const sockaddr* address, socklen_t length, char* host, socklen_t host_size,
                           char* service, socklen_t service_size, int flags) {
  static const auto real = reinterpret_cast<decltype(&getnameinfo)>(::dlsym(RTLD_NEXT, "getnameinfo"));
  return real(address, length, host, host_size, service, service_size, flags | NI_NUMERICHOST);
}

int main(int argc, char** argv) {
  if (argc == 4 && argv[1] == support::program_flag) {
    support::pass_for_own_host();
    return support::programs().at(argv[2])(argc, argv, support::Json::parse(argv[3]));
  }
  return Catch::Session().run(argc, argv);
}
