#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/loop_iterator.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/loading/feed.hpp>
#include <lockstep/detail/loading/stream_use.hpp>
#include <lockstep/detail/step/batch_options_of.hpp>
#include <lockstep/detail/step/data_summary.hpp>
#include <lockstep/detail/step/parts_feed.hpp>
#include <lockstep/detail/step/run_loop.hpp>
#include <lockstep/run/step.hpp>

#include <cstdint>
#include <iterator>
#include <optional>
#include <type_traits>
#include <utility>

namespace lockstep {

/// The steps of a run that are still to do. Iterate it, or call `next`. Saves and stops happen as a step
/// ends.
template <class Source>
class Steps {
  using Feed = detail::Feed<std::remove_reference_t<Source>>;

 public:
  using Batch = typename Feed::Batch;

  auto begin() {
    detail::require<UsageError>(!std::exchange(begun_, true),
                                "Run: these steps were iterated before; call steps() again to go on");
    loop_.enter_loop([this](std::int64_t local) { return feed_.indices(local); });
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// For a program that has a loop of its own. Ends the step under way, if any, and begins the next. Null
  /// from the end of the run on.
  Step<Batch>* next() {
    if (has_ended_) return nullptr;
    is_driven_ = true;
    // An exception destroys this, and so leaves the loop.
    auto iterator = driven_ ? std::move(++*std::exchange(driven_, std::nullopt)) : begin();
    has_ended_ = iterator == end();
    if (has_ended_) return nullptr;
    driven_.emplace(std::move(iterator));
    return &step_;
  }

  /// Ends the step now, with its report and any checkpoint. Call it if saved state changes before the next
  /// step is asked for. False if the run has ended.
  bool end_step() {
    if (has_ended_) return false;
    return loop_.end_step() || (driven_ && next() != nullptr);
  }

 private:
  using Iterator = detail::LoopIterator<Steps, Step<Batch>>;
  friend Iterator;
  friend class Run;

  Steps(detail::RunLoop& loop, Source&& source)
      : loop_(loop),
        source_(std::forward<Source>(source)),
        use_(loop.group(), source_, /*for_training=*/true),
        feed_(source_, loop.group(), detail::batch_options_of(loop.options())),
        step_(loop.step(), [this](std::int64_t local) -> Batch { return feed_.batch(local); }) {
    loop.start(feed_.order(), [&] { return detail::summarise(source_); });
    use_.begin();
    feed_.pass_over([&loop](std::int64_t number) { return loop.passes_over(number); });
    feed_.start(loop.progress());
  }

  Step<Batch>* advance() {
    return loop_.next_step([&] { return feed_.next(); }) ? &step_ : nullptr;
  }

  void leave() noexcept {
    loop_.leave_loop();
    if (is_driven_) loop_.warn_of_unsaved_steps();
    feed_.stop();
    use_.end();
  }

  detail::RunLoop& loop_;
  Source source_;  ///< A reference, unless a temporary was passed.
  detail::StreamUse use_;
  Feed feed_;
  Step<Batch> step_;
  bool begun_ = false;
  bool has_ended_ = false;
  bool is_driven_ = false;
  std::optional<Iterator> driven_;  ///< The loop that `next` is in.
};

}  // namespace lockstep
