#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/model_ref.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A model's buffers, sorted by what its `BufferOptions` say of them.
struct BufferKinds {
  std::vector<NamedTensor> constant;
  std::vector<NamedTensor> changing;
  std::vector<std::size_t> summed;  ///< Indices into `changing`.

  explicit BufferKinds(const ModelRef& model) {
    const auto& options = model.buffer_options();
    const auto all = distinct(model->named_buffers());
    for (const auto* names : {&options.constant, &options.summed}) {
      for (const auto& name : *names) require_known(name, all);
    }
    const auto known_constant = MirrorModule::notes_in(*model).constant;
    for (const auto& buffer : all) {
      const auto is_in = [&](const std::vector<std::string>& names) {
        return std::ranges::any_of(names, [&](const std::string& name) { return answers_to(buffer, name); });
      };
      const bool is_summed = is_in(options.summed);
      require(!is_summed || !is_in(options.constant),
              "BufferOptions: {} is both constant and summed; name it once", buffer.name);
      require(!is_summed || !(buffer.tensor.is_complex() || buffer.tensor.scalar_type() == at::kBool),
              "BufferOptions: {} is {}, which cannot be summed; use real numbers", buffer.name,
              c10::toString(buffer.tensor.scalar_type()));
      if (is_summed) summed.push_back(changing.size());
      const bool is_constant =
          is_in(options.constant) || (known_constant.contains(buffer.name) && !is_summed);
      (is_constant ? constant : changing).push_back(buffer);
    }
  }

 private:
  static bool answers_to(const NamedTensor& buffer, const std::string& name) {
    return buffer.name == name || buffer.name.ends_with('.' + name);
  }

  static void require_known(const std::string& name, const std::vector<NamedTensor>& all) {
    std::vector<std::string> names;
    for (const auto& buffer : all) {
      if (answers_to(buffer, name)) return;
      names.push_back(buffer.name);
    }
    fail("BufferOptions: the model has no buffer '{}'; choose from [{}]", name, first_few(names));
  }
};

/// Checks that forward leaves alone the buffers that were declared constant: by their versions, and in the
/// first micro-batch by their values too.
class ConstantBuffers {
 public:
  ConstantBuffers(std::vector<NamedTensor> buffers, bool by_values)
      : buffers_(std::move(buffers)), by_values_(by_values) {}

  void begin_pass() { marks_ = marks(); }

  void end_micro_batch() {
    const auto now = marks();
    for (std::size_t index = 0; index < now.size(); ++index) {
      require<UsageError>(now[index] == marks_[index],
                          "lockstep: forward changed the buffer {}, which is declared constant; take it out "
                          "of BufferOptions::constant",
                          buffers_[index].name);
    }
    if (std::exchange(by_values_, false)) begin_pass();
  }

 private:
  std::vector<std::pair<std::int64_t, std::uint32_t>> marks() const {
    std::vector<std::pair<std::int64_t, std::uint32_t>> all;
    all.reserve(buffers_.size());
    for (const auto& [name, tensor] : buffers_)
      all.emplace_back(version_of(tensor), by_values_ ? checksum_of(tensor) : 0);
    return all;
  }

  std::vector<NamedTensor> buffers_;
  bool by_values_;
  std::vector<std::pair<std::int64_t, std::uint32_t>> marks_;
};

/// Makes buffers that change in forward (BatchNorm, spectral norm, fake quantisation) independent of the
/// layout: every micro-batch starts from the step's buffers, and an update keeps what micro-batch 0 made of
/// them, or the additions of all. Averaging instead would corrupt buffers that are constant.
class ModelBuffers {
 public:
  enum class Use { training, evaluation };

  ModelBuffers(Group group, const ModelRef& model, Use use = Use::training)
      : group_(std::move(group)), use_(use), kinds_(model), constant_(kinds_.constant, use == Use::training) {
    for (const auto& buffer : kinds_.changing) live_.push_back(buffer.tensor);
  }

  bool has_sums() const { return !kinds_.summed.empty(); }

  void begin_pass() {
    constant_.begin_pass();
    if (live_.empty()) return;
    if (start_.first_misfit(live_) < live_.size()) {
      start_ = BufferCopy(live_, group_.device());
      if (use_ == Use::training) kept_ = BufferCopy(live_, group_.device());
    }
    copy_all(start_.views, live_);
    if (use_ == Use::training) kept_.bytes.copy_(start_.bytes);
    additions_.clear();
    note_versions();
    kept_state_ = Kept::on_owner;
  }

  void end_micro_batch(bool keep) {
    constant_.end_micro_batch();
    if (live_.empty()) return;
    require_same_form("forward");
    if (keep) copy_all(kept_.views, live_);
    if (has_sums() && use_ == Use::training) additions_.push_back(sums_in(live_) - sums_in(start_.views));
    put_back();
  }

  /// Restores the buffers that the pass began with.
  void put_back() {
    if (start_.first_misfit(live_) == live_.size()) copy_all(live_, start_.views);
    note_versions();
  }

  /// Collective. Fetches the kept buffers from `owner`, the rank that had micro-batch 0, once a pass.
  Pending start_broadcast(int owner) {
    if (kept_state_ != Kept::on_owner) return {};
    kept_state_ = Kept::on_all_ranks;
    sums_due_ = has_sums();
    if (group_.size() == 1) return {};

    return step_channel(group_).broadcast(kept_.bytes, owner);
  }

  /// Collective. For the model's own update, which has the last word on the pass.
  void commit(bool applied) {
    if (applied && (kept_state_ == Kept::on_all_ranks || kept_state_ == Kept::rejected)) accept();
    if (!applied && kept_state_ == Kept::accepted) replace(kept_, start_);
    kept_state_ = Kept::none;
  }

  /// Collective. For another model's update: the first after a pass decides, until this model has its own.
  void follow(int owner, bool applied) {
    start_broadcast(owner).wait();
    if (kept_state_ != Kept::on_all_ranks) return;
    if (applied) accept();
    kept_state_ = applied ? Kept::accepted : Kept::rejected;
  }

 private:
  enum class Kept { none, on_owner, on_all_ranks, accepted, rejected };

  void require_same_form(const char* culprit) const {
    if (const auto index = start_.first_misfit(live_); index < live_.size()) {
      fail<UsageError>(
          "lockstep: {} changed the shape or type of the buffer {}; run one forward before training, so that "
          "it has its final form",
          culprit, kinds_.changing[index].name);
    }
  }

  void note_versions() {
    versions_.resize(live_.size());
    std::ranges::transform(live_, versions_.begin(), version_of);
  }

  /// The summed ones among `buffers`, as one row of doubles.
  at::Tensor sums_in(const std::vector<at::Tensor>& buffers) const {
    std::vector<at::Tensor> parts;
    parts.reserve(kinds_.summed.size());
    for (const auto index : kinds_.summed) parts.push_back(buffers[index].detach().flatten().to(at::kDouble));
    return at::cat(parts);
  }

  /// Collective. Every rank adds the same rows, one for each micro-batch, in the same order.
  void total_sums() {
    const auto start = sums_in(start_.views);
    const auto own = additions_.empty() ? start.new_empty({0, start.numel()}) : at::stack(additions_);
    const auto total = start + group_.all_gather(own).sum(0);
    std::int64_t offset = 0;
    for (const auto index : kinds_.summed) {
      const auto& kept = kept_.views[index];
      kept.copy_(
          total.narrow(0, std::exchange(offset, offset + kept.numel()), kept.numel()).view(kept.sizes()));
    }
  }

  void accept() {
    if (std::exchange(sums_due_, false)) total_sums();
    replace(start_, kept_);
  }

  /// Takes the buffers from what `from` holds to what `to` holds, and keeps what the program has done to them
  /// since the pass. On a device, that is looked for only where a version has changed.
  void replace(const BufferCopy& from, const BufferCopy& to) {
    const at::NoGradGuard no_grad;
    require_same_form("the program");
    for (std::size_t index = 0; index < live_.size(); ++index) {
      const auto& live = live_[index];
      const auto& old = from.views[index];
      const auto& next = to.views[index];
      if ((!live.is_cpu() && version_of(live) == versions_[index]) || have_same_bits(live, old)) continue;
      if (have_same_bits(next, old)) {
        next.copy_(live);
      } else if (std::ranges::count(kinds_.summed, index) > 0) {
        next.add_(live - old);
      } else if (group_.is_main() && !std::exchange(warned_of_conflict_, true)) {
        warn(
            "forward changes the buffer {}, and so did the program before the update, which keeps only "
            "forward's change; change it after the update, or declare it summed",
            kinds_.changing[index].name);
      }
      old.copy_(live);
    }
    copy_all(live_, to.views);
    note_versions();
  }

  Group group_;
  Use use_;
  BufferKinds kinds_;
  ConstantBuffers constant_;
  std::vector<at::Tensor> live_;
  std::vector<std::int64_t> versions_;  ///< The versions of `live_` when this object last wrote to it.
  BufferCopy start_;                    ///< The buffers as the pass found them.
  BufferCopy kept_;                     ///< The buffers as an update will leave them.
  std::vector<at::Tensor> additions_;   ///< What each own micro-batch added to the summed buffers.
  Kept kept_state_ = Kept::none;
  bool sums_due_ = false;
  bool warned_of_conflict_ = false;
};

}  // namespace lockstep::detail
