#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/detail/profile_span.hpp>

#include <ATen/Version.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::detail {

/// `build` is what `at::show_config` gives. LibTorch itself would complain only after the recording.
inline void require_profiler_in(std::string_view build) {
  require(build.find("-DUSE_KINETO") != std::string_view::npos,
          "Run: profile.file is set, but this LibTorch was built without Kineto, the profiler that writes "
          "traces; use a LibTorch from pytorch.org or conda-forge");
}

/// Has LibTorch's profiler record a window of steps on the main rank.
class RunProfiler {
 public:
  /// Collective.
  RunProfiler(const Group& group, const ProfileOptions& options) : device_(group.device()) {
    succeed_together(group, [&] {
      if (options.file.empty() || !group.is_main()) return;
      require_profiler_in(at::show_config());
      require_writable(options.file);
      file_ = options.file;
      window_ = options.steps;
    });
  }
  RunProfiler(const RunProfiler&) = delete;
  RunProfiler& operator=(const RunProfiler&) = delete;

  ~RunProfiler() {
    stop();
    if (!file_.empty() && window_)
      warn("Run: {} is not written, as this process took none of the steps {} to {}", file_.string(),
           window_->first, window_->last);
  }

  /// Call before the step's data is read. The step before ends here, and so includes its checkpoint.
  void begin_step(std::int64_t number) {
    if (file_.empty()) return;
    if (!window_) window_ = {number, number + default_steps - 1};
    if (!window_->contains(number)) return stop();
    if (!step_) start();
    // Readers of PyTorch's traces find the steps by this name.
    step_.emplace(std::to_string(number), "ProfilerStep#");
  }

  /// Writes the trace, if one is being recorded. A failure costs only the trace.
  void stop() noexcept {
    if (!step_) return;
    step_.reset();
    const auto file = std::exchange(file_, {});
    try {
      const auto trace = torch::autograd::profiler::disableProfiler();
      std::filesystem::create_directories(std::filesystem::absolute(file).parent_path());
      trace->save(file.string());
    } catch (const std::exception& error) {
      warn("Run: {} is not written: {}", file.string(), message_of(error));
    }
  }

 private:
  static constexpr std::int64_t default_steps = 5;

  void start() const {
    namespace impl = torch::profiler::impl;
    require<UsageError>(!impl::profilerEnabled(),
                        "Run: profile.file is set, but the program has started LibTorch's profiler itself, "
                        "whose trace names lockstep's phases too; use one of the two");
    const impl::ProfilerConfig config(impl::ProfilerState::KINETO);
    std::set activities{impl::ActivityType::CPU};
    if (device_.is_cuda()) activities.insert(impl::ActivityType::CUDA);
    torch::autograd::profiler::prepareProfiler(config, activities);
    torch::autograd::profiler::enableProfiler(config, activities);
  }

  c10::Device device_;
  std::filesystem::path file_;  ///< Empty if there is nothing left to record.
  std::optional<StepRange> window_;
  std::optional<ProfileSpan> step_;  ///< Set while the profiler is on.
};

}  // namespace lockstep::detail
