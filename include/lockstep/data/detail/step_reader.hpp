#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/micro_batches.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// How a source is read: the program's options, and what lockstep adds to them.
struct ReadOptions : BatchOptions {
  ReadOptions(BatchOptions options = {}) : BatchOptions(std::move(options)) {}

  bool for_batch_norm = false;  ///< See `MicroBatches`.
  bool tells_epochs = true;     ///< False for an evaluation, whose dataset may be the training's.
  bool coarse_blocks = false;   ///< See `shuffle_of`.
};

/// A step, and this rank's part in it.
struct StepShare {
  PlannedStep plan{};              ///< The plan's size counts the real samples of all ranks.
  std::int64_t micro_batches = 0;  ///< Over all ranks.
  Range own{};                     ///< This rank's micro-batches.
                /// This rank's micro-batches that have samples: fewer than `own` once its own data run out.
  std::int64_t local_micro_batches = 0;
  std::int64_t local_samples = 0;
  std::int64_t left_unused = 0;  ///< Samples that the epoch leaves, if it ends here and they are known.
  MicroBatches cut{};            ///< Of the step, or of this rank's samples if it reads its own.
  std::int64_t first_in_cut = 0;

  /// Which of this rank's samples its k-th micro-batch has.
  Range samples_of(std::int64_t k) const {
    const auto before = cut.samples_of({first_in_cut, first_in_cut + k}).size();
    return {before, cut.samples_of({first_in_cut, first_in_cut + k + 1}).size()};
  }
};

/// The keys of the generators of some samples.
struct SampleKeys {
  std::uint64_t seed = 0;
  std::int64_t first_position = 0;
  const std::int64_t* positions = nullptr;  ///< Null if they are consecutive.

  std::int64_t position() const { return positions != nullptr ? *positions : first_position; }
  SampleKeys from(std::int64_t sample) const {
    return {seed, first_position + sample, positions != nullptr ? positions + sample : nullptr};
  }
};

/// This rank's part of a step, before loading.
struct ReadStep {
  StepShare step{};
  std::vector<std::int64_t> indices{};  ///< Into a dataset, or positions in a stream.
  SampleKeys keys{};
  std::shared_ptr<const void> items{};    ///< From a stream: a vector of its items, one for each index.
  bool exhausted = false;                 ///< True if this rank's own stream has nothing after these samples.
  std::vector<std::int64_t> positions{};  ///< Set if the step was sorted.

  SampleKeys keys_from(std::int64_t sample) const {
    return SampleKeys{keys.seed, keys.first_position, positions.empty() ? nullptr : positions.data()}.from(
        sample);
  }
};

/// The properties of a source that decide where its steps and epochs begin.
struct SourceShape {
  enum class Kind { none, dataset, stream };
  struct PerRank {
    int ranks = 1;
    Imbalance imbalance = Imbalance::drain;
    bool operator==(const PerRank&) const = default;
  };

  Kind kind = Kind::none;
  std::optional<std::int64_t> size{};
  std::optional<PerRank> per_rank{};  ///< Set if each rank reads its own data.

  bool operator==(const SourceShape&) const = default;
};

/// All that must be equal on every rank and at a resume for a source to give the same samples.
struct OrderIdentity {
  SourceShape shape{};
  NamedTexts shuffling{};

  bool operator==(const OrderIdentity&) const = default;
};

// An identity as checkpoints and states store it. The names, their order and the wording never change.

inline constexpr std::string_view sized_stream_prefix = "a stream of ";

inline std::string size_setting(const SourceShape& shape) {
  if (shape.kind == SourceShape::Kind::none) return "none";
  if (shape.kind == SourceShape::Kind::dataset) return std::to_string(*shape.size);
  if (shape.per_rank) return "a stream on each rank";
  return shape.size ? std::string(sized_stream_prefix) + std::to_string(*shape.size) : "a stream";
}

inline NamedTexts settings_of(const OrderIdentity& identity) {
  NamedTexts settings;
  if (const auto& per_rank = identity.shape.per_rank) {
    settings = {{"ranks", std::to_string(per_rank->ranks)},
                {"imbalance", per_rank->imbalance == Imbalance::drain ? "drain" : "stop_early"}};
  }
  settings.emplace_back("dataset size", size_setting(identity.shape));
  settings.insert(settings.end(), identity.shuffling.begin(), identity.shuffling.end());
  return settings;
}

inline SourceShape parse_source_shape(const NamedTexts& settings) {
  SourceShape shape;
  const auto size = find_text(settings, "dataset size").value_or("none");
  shape.size = parse_integer<std::int64_t>(size);
  if (size != "none") shape.kind = shape.size ? SourceShape::Kind::dataset : SourceShape::Kind::stream;
  if (size.starts_with(sized_stream_prefix))
    shape.size = parse_integer<std::int64_t>(size.substr(sized_stream_prefix.size()));
  const auto ranks = find_text(settings, "ranks"), imbalance = find_text(settings, "imbalance");
  if (ranks && imbalance) {
    shape.per_rank = {parse_integer<int>(*ranks).value_or(0),
                      imbalance == "drain" ? Imbalance::drain : Imbalance::stop_early};
  }
  return shape;
}

enum class StepAgreement {
  go_on,
  reopen,  ///< What was read beyond this step must be discarded. Reading stops until the next step.
  ended,   ///< There is no such step.
};

/// Decides the steps of one kind of source.
class StepReader {
 public:
  virtual ~StepReader() = default;

  virtual OrderIdentity identity() const = 0;

  /// The extent of a run that has come to `start`, perhaps under other options.
  virtual RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                           const Progress& start) const = 0;

  /// Where a run goes on whose batch or data have changed. The position of `saved` counts from the start of
  /// its epoch, if its source could restart.
  virtual Progress carry_over(const Progress& saved) const = 0;

  virtual void start(const Progress& progress) = 0;

  /// Runs ahead of the loop, on one thread at a time.
  virtual std::optional<ReadStep> read() = 0;

  /// On the loop's thread, for readers that need a collective to know a step. Completes `step`.
  virtual StepAgreement agree(const ReadStep& /*read*/, StepShare& /*step*/) { return StepAgreement::go_on; }

  /// After `StepAgreement::reopen`, once reading has stopped. Completes `step`.
  virtual void close(StepShare& /*step*/) {}

  /// Before reading goes on in a later epoch.
  virtual void reopen() {}
};

}  // namespace lockstep::detail
