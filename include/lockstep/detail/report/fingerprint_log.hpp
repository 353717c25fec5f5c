#pragma once

#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/report/json_log.hpp>
#include <lockstep/detail/step/model_tensors.hpp>
#include <lockstep/detail/step/step_fingerprint.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/train/model_ref.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

using NamedModels = std::vector<std::pair<std::string, ModelRef>>;

/// A log whose lines hold each step's fingerprint, so that it goes through a resume as any log does.
class FingerprintLog {
 public:
  FingerprintLog(const std::filesystem::path& path, std::int64_t steps_done, const NamedTexts& options,
                 NamedModels models)
      : log_(path, steps_done), models_(std::move(models)), options_(joined(options, [](const auto& option) {
          return json_string(option.first) + ':' + json_string(option.second);
        })) {
    if (steps_done == 0) initial_ = fmt::format(R"("initial":[{}],)", weights());
  }

  void write(StepRecord record, const StepFingerprint& step) {
    const auto data = joined(step.data(), [](const auto& entry) {
      return fmt::format(R"({{"micro_batch":{},"digest":"{:08x}","indices":[{}]}})", entry.first,
                         entry.second.digest, fmt::join(entry.second.indices, ","));
    });
    const auto updates = joined(step.updates(), [](const StepFingerprint::Update& update) {
      const auto losses = joined(update.losses, [](const auto& loss) {
        return fmt::format("[{},{}]", loss.first, log_number(loss.second));
      });
      return fmt::format(R"({{"model":{},"losses":[{}],"gradients":[{}],"lr":{}}})",
                         json_string(update.model), losses, digests(update.gradients), log_number(update.lr));
    });
    record.metrics.clear();
    log_.write(record,
               fmt::format(R"("fingerprint":1,"options":{{{}}},{}"data":[{}],"updates":[{}],"weights":[{}])",
                           options_, std::exchange(initial_, {}), data, updates, weights()));
  }

  void sync() { log_.sync(); }

 private:
  static std::string joined(const auto& items, const auto& text_of) {
    std::string all;
    for (const auto& item : items) all += (all.empty() ? "" : ",") + text_of(item);
    return all;
  }

  static std::string digests(const NamedDigests& all) {
    return joined(all, [](const auto& each) {
      return fmt::format(R"([{},"{:08x}"])", json_string(each.first), each.second);
    });
  }

  std::string weights() const {
    NamedDigests all;
    for (const auto& [name, model] : models_) {
      for (const auto& weight : unique_weights(*model))
        all.emplace_back(name + '.' + weight.name, checksum_of(weight.tensor));
    }
    return digests(all);
  }

  JsonLog log_;
  NamedModels models_;
  std::string options_;
  std::string initial_;
};

}  // namespace lockstep::detail
