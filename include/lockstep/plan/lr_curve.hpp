#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/plan/lr_marks.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <string>

namespace lockstep {

/// How a rate falls from 1 to 0 as p goes from 0 to 1. A warmup is its mirror image.
enum class Curve {
  linear,          ///< 1 - p
  cosine,          ///< (1 + cos(pi p)) / 2
  one_minus_sqrt,  ///< 1 - sqrt(p)
  exponential,     ///< 2^(1 - p) - 1
};

struct MomentumRange {
  double low = 0.85;  ///< At the peak rate.
  double high = 0.95;
};

namespace detail {

class ScheduleClock;

enum class LrKind { constant, polynomial, restarts, waves, inverse_sqrt, stable_decay, one_cycle };

struct LrShape {
  const char* name = "";
  LrKind kind = LrKind::constant;
  Amount warmup = updates(0);
  std::optional<Amount> end{};
  std::optional<Amount> span{};  ///< The length of the decay, or its timescale.
  double min_lr = 0;
  double min_factor = 0;
  double warmup_from = 0;
  Curve warmup_curve = Curve::linear;
  Curve decay_curve = Curve::cosine;
  double cycles = 1;
  double power = 1;
  std::int64_t model_size = 0;  ///< Above 0 for Noam.
  bool three_phase = false;
  std::optional<MomentumRange> momentum{};
};

inline double fall(Curve curve, double progress) {
  switch (curve) {
    case Curve::cosine:
      return (1 + std::cos(std::numbers::pi * progress)) / 2;
    case Curve::one_minus_sqrt:
      return 1 - std::sqrt(progress);
    case Curve::exponential:
      return std::exp2(1 - progress) - 1;
    default:
      return 1 - progress;
  }
}

inline double progress_between(double begin, double end, double now) {
  return now >= end ? 1 : now <= begin ? 0 : (now - begin) / (end - begin);
}

}  // namespace detail

/// What `cosine()` and its siblings return. Give it to a ProcessAwareScheduler.
class LrSchedule {
 public:
  explicit LrSchedule(const detail::LrShape& shape) : shape_(shape) {
    using detail::require;
    validate("warmup", shape.warmup, true);
    if (shape.end) validate("end", *shape.end, false);
    if (shape.span)
      validate(is(Kind::stable_decay) ? "decay" : "timescale", *shape.span, is(Kind::stable_decay));
    require(shape.min_lr >= 0, "{}: min_lr is {}; give 0 or more", shape.name, shape.min_lr);
    require(shape.min_factor >= 0 && shape.min_factor <= 1, "{}: min_factor is {}; give 0 to 1", shape.name,
            shape.min_factor);
    require(shape.min_lr == 0 || shape.min_factor == 0, "{}: min_lr is {} and min_factor is {}; give one",
            shape.name, shape.min_lr, shape.min_factor);
    require(shape.warmup_from >= 0 && shape.warmup_from <= 1, "{}: warmup_from is {}; give 0 to 1",
            shape.name, shape.warmup_from);
    if (shape.end && shape.end->unit == shape.warmup.unit) {
      require(shape.warmup.count < shape.end->count || shape.warmup.fraction < shape.end->fraction,
              "{}: the warmup is {} and the end {}; end after the warmup", shape.name,
              to_string(shape.warmup), to_string(*shape.end));
    }
  }

 private:
  friend class detail::ScheduleClock;
  using Kind = detail::LrKind;
  using Mark = detail::Mark;

  bool is(Kind kind) const { return shape_.kind == kind; }

  void validate(const char* option, const Amount& amount, bool may_be_zero) const {
    const auto value = amount.unit == Unit::fraction ? amount.fraction : static_cast<double>(amount.count);
    detail::require((may_be_zero ? value >= 0 : value > 0) && amount.fraction <= 1,
                    "{}: {} is {}; give {}, and no fraction above 1", shape_.name, option, to_string(amount),
                    may_be_zero ? "0 or more" : "more than 0");
  }

  /// The unit that the schedule's own amounts ask for.
  Unit preferred_unit(Unit otherwise) const {
    if (shape_.span && shape_.span->unit == Unit::epochs) return Unit::samples;
    for (const auto& amount : {shape_.span, shape_.end, std::optional(shape_.warmup)}) {
      if (amount && amount->count > 0 && detail::clock_unit(amount->unit)) {
        return *detail::clock_unit(amount->unit);
      }
    }
    return otherwise;
  }

  /// Places the schedule on the run. Returns what is missing for that, if anything.
  std::string place(const RunExtent& extent, double ticks_per_update) {
    const detail::MarkFinder finder{&extent, preferred_unit(extent.unit), ticks_per_update};
    const auto run_end = finder.run_end();
    const auto end = shape_.end ? finder.find(*shape_.end, run_end) : run_end;
    const auto whole = shape_.end && shape_.end->unit != Unit::fraction ? end : run_end;
    const auto warmup = finder.find(shape_.warmup, whole);
    const auto span = shape_.span ? finder.find(*shape_.span, whole) : warmup;
    const bool needs_end = shape_.end || !(is(Kind::constant) || is(Kind::inverse_sqrt));

    const auto unknown = [&](const char* option, const Amount& amount) {
      return fmt::format(
          "{}: {} is {}, but the length of {} is unknown; give it in updates, samples or tokens", shape_.name,
          option, to_string(amount), amount.unit == Unit::epochs ? "an epoch" : "the run");
    };
    if (shape_.end && !end) return unknown("the end", *shape_.end);
    if (needs_end && !end) {
      return fmt::format(
          "{}: the length of the run is unknown; give the schedule an end, as in .end = "
          "updates(1000), or the run a length that is known in advance",
          shape_.name);
    }
    if (!warmup) return unknown("the warmup", shape_.warmup);
    if (!span) return unknown("the decay", *shape_.span);
    if (is(Kind::stable_decay) && span->count > 0 && span->unit != end->unit) {
      return fmt::format("{}: the decay is {}, but the end is not known in that unit; give it as a fraction",
                         shape_.name, to_string(*shape_.span));
    }

    const auto settle = [&](Mark mark) {
      if (!is(Kind::one_cycle)) return Mark{mark.unit, detail::whole_count(mark.count)};
      return Mark{mark.unit, mark.count - (mark.unit == Unit::updates ? 1 : 0)};
    };
    end_ = needs_end ? std::optional(settle(*end)) : std::nullopt;
    warmup_ = settle(*warmup);
    span_ = settle(*span);
    if (is(Kind::inverse_sqrt) && span_.count == 0) span_.count = 10000;
    return {};
  }

  bool counts(Unit unit) const {
    const auto uses = [&](const Mark& mark) { return mark.unit == unit && mark.count > 0; };
    return uses(warmup_) || uses(span_) || (end_ && uses(*end_));
  }

  bool warming_up(const AppliedWork& applied) const { return warmup_.now(applied) < warmup_.count; }

  /// Where the warmup ended on another mark's clock. `warm` is the work applied at that moment.
  double warmup_end(const Mark& other, const AppliedWork& warm) const {
    return other.unit == warmup_.unit ? warmup_.count : other.now(warm);
  }

  double rise(const AppliedWork& applied) const {
    const auto progress = detail::progress_between(0, warmup_.count, warmup_.now(applied));
    return shape_.warmup_curve == Curve::linear ? progress : detail::fall(shape_.warmup_curve, 1 - progress);
  }

  double rate(double peak, const AppliedWork& applied, const AppliedWork& warm) const {
    if (shape_.model_size > 0) peak /= std::sqrt(static_cast<double>(shape_.model_size) * warmup_.count);
    const auto first = peak * shape_.warmup_from;
    if (warming_up(applied)) return std::lerp(first, peak, rise(applied));
    const auto last = std::min(peak, shape_.min_lr + peak * shape_.min_factor);
    if (is(Kind::constant)) return peak;
    if (is(Kind::one_cycle)) return cycle(peak, first, last, applied, warm);
    if (!is(Kind::inverse_sqrt)) return std::lerp(last, peak, decay(applied, warm));
    if (end_ && end_->now(applied) > end_->count) return last;
    const auto since_warmup = std::max(0.0, span_.now(applied) - warmup_end(span_, warm));
    return std::max(last, peak * std::sqrt(span_.count / (span_.count + since_warmup)));
  }

  std::optional<double> momentum(const AppliedWork& applied, const AppliedWork& warm) const {
    if (!shape_.momentum) return std::nullopt;
    const auto [low, high] = *shape_.momentum;
    return warming_up(applied) ? std::lerp(high, low, rise(applied)) : cycle(low, high, high, applied, warm);
  }

  /// From 1 at the peak to 0 at the minimum.
  double decay(const AppliedWork& applied, const AppliedWork& warm) const {
    const auto begin = is(Kind::stable_decay) ? end_->count - span_.count : warmup_end(*end_, warm);
    const auto progress = detail::progress_between(begin, end_->count, end_->now(applied));
    if (is(Kind::polynomial)) return std::pow(1 - progress, shape_.power);
    if (is(Kind::waves)) return detail::fall(Curve::cosine, shape_.cycles * progress);
    return progress >= 1 ? 0 : detail::fall(shape_.decay_curve, std::fmod(shape_.cycles * progress, 1));
  }

  double cycle(double top, double first, double last, const AppliedWork& applied,
               const AppliedWork& warm) const {
    const auto turn = warmup_end(*end_, warm);
    const auto now = std::min(end_->now(applied), end_->count);
    const auto descend = [&](double from, double to, double begin, double end) {
      return std::lerp(to, from, detail::fall(shape_.decay_curve, detail::progress_between(begin, end, now)));
    };
    if (now <= turn) return top;
    if (!shape_.three_phase) return descend(top, last, turn, end_->count);
    return now <= 2 * turn ? descend(top, first, turn, 2 * turn)
                           : descend(first, last, 2 * turn, end_->count);
  }

  detail::LrShape shape_;
  Mark warmup_;
  Mark span_;
  std::optional<Mark> end_;
};

}  // namespace lockstep
