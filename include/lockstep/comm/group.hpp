#pragma once

#include <lockstep/comm/channel.hpp>
#include <lockstep/comm/exchange.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/named_texts.hpp>

#include <ATen/ops/cat.h>

#include <cmath>
#include <cstdio>
#include <map>
#include <sstream>

namespace lockstep {

class Group;

namespace detail {
inline GroupState& state_of(const Group& group);
inline Group make_group(std::shared_ptr<GroupState> state);
}  // namespace detail

/// The processes of a job, as one of them sees it. A cheap handle: copies are the same group.
/// Every rank must make the same collective calls in the same order, from one thread at a time.
class Group {
 public:
  /// This process alone.
  static Group single(c10::Device device = c10::kCPU) {
    auto state = std::make_shared<detail::GroupState>();
    state->device = device.is_cuda() && !device.has_index() ? c10::Device(c10::kCUDA, 0) : device;
    return Group(std::move(state));
  }

  int rank() const { return state_->rank; }
  int size() const { return state_->size; }
  int local_rank() const { return state_->local_rank; }
  int local_size() const { return state_->local_size; }
  bool is_main() const { return rank() == 0; }
  Layout layout() const { return {.rank = rank(), .world_size = size()}; }
  c10::Device device() const { return state_->device; }

  void barrier() const {
    if (size() > 1) detail::exchange_payloads(*state_, "barrier");
  }

  /// In place. The last bits of a floating-point sum depend on the backend and the number of ranks.
  void all_reduce(const at::Tensor& tensor, Reduce reduce = Reduce::sum) const {
    require_dense(tensor, "all_reduce");
    if (size() == 1) return;
    detail::exchange_payloads(*state_, fmt::format("all_reduce({}) of {}", name(reduce), describe(tensor)));
    // The backends have no arithmetic for these two types.
    const bool widen = tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kShort;
    const auto values = flat(widen ? tensor.to(at::kInt) : tensor);
    channel_for(tensor).all_reduce(values, reduce).wait();
    write_back(values, tensor);
  }

  /// In place.
  void broadcast(const at::Tensor& tensor, int root = 0) const {
    require_dense(tensor, "broadcast");
    require_root(root);
    if (size() == 1) return;
    detail::exchange_payloads(*state_, fmt::format("broadcast from rank {} of {}", root, describe(tensor)));
    const auto values = flat(tensor);
    channel_for(tensor).broadcast(values, root).wait();
    if (rank() != root) write_back(values, tensor);
  }

  /// All ranks' rows, in rank order, outside autograd. Their numbers may differ; a scalar is one row.
  at::Tensor all_gather(const at::Tensor& tensor) const {
    require_dense(tensor, "all_gather");
    const auto rows = tensor.dim() == 0 ? tensor.detach().unsqueeze(0) : tensor.detach();
    if (size() == 1) return rows.clone(at::MemoryFormat::Contiguous);
    const auto counts =
        gather_values(fmt::format("all_gather of rows of {}", describe(rows, 1)), rows.size(0));
    auto shape = rows.sizes().vec();
    shape[0] = *std::max_element(counts.begin(), counts.end());
    const auto padded = at::zeros(shape, rows.options());
    padded.narrow(0, 0, rows.size(0)).copy_(rows);
    shape.insert(shape.begin(), size());
    const auto all = at::empty(shape, rows.options());
    channel_for(tensor).all_gather(flat(all), flat(padded)).wait();
    std::vector<at::Tensor> parts;
    parts.reserve(counts.size());
    for (const auto count : counts) parts.push_back(all[std::ssize(parts)].narrow(0, 0, count));
    return at::cat(parts);
  }

  /// Combines in rank order on the host, so every rank gets the same bits. A NaN wins in min and max.
  template <class T>
    requires std::is_arithmetic_v<T>
  [[nodiscard]] T all_reduce(T value, Reduce reduce = Reduce::sum) const {
    const auto values = gather_values(
        fmt::format("all_reduce({}) of {}", name(reduce), detail::describe_value_type<T>()), value);
    T result = values[0];
    for (std::size_t rank = 1; rank < values.size(); ++rank) {
      const T next = values[rank];
      if (reduce == Reduce::sum) {
        result = static_cast<T>(result + next);
      } else if (std::isnan(next) || (reduce == Reduce::min ? next < result : next > result)) {
        result = next;
      }
    }
    return result;
  }

  template <detail::SmallValue T>
  [[nodiscard]] T broadcast(const T& value, int root = 0) const {
    require_root(root);
    if (size() == 1) return value;
    const auto payloads = detail::exchange_payloads(
        *state_, fmt::format("broadcast from rank {} of {}", root, detail::describe_value_type<T>()),
        rank() == root ? detail::value_bytes(value) : std::string_view());
    return detail::value_from_bytes<T>(payloads[root]);
  }

  /// By rank. Strings and vectors may differ in length.
  template <detail::SmallValue T>
  std::vector<T> all_gather(const T& value) const {
    return gather_values("all_gather of " + detail::describe_value_type<T>(), value);
  }

  /// Collective. Rank 0 runs `work` to its end before the others begin it, as when it fills a cache.
  template <std::invocable Work>
  auto main_first(Work&& work) const {
    return in_turn(is_main(), work);
  }

  /// The same with the first rank of each host, for a cache on a local disk.
  template <std::invocable Work>
  auto local_main_first(Work&& work) const {
    return in_turn(local_rank() == 0, work);
  }

  /// One line on the standard output of rank 0, and nothing on the others. Not a collective.
  void print(std::string_view line) const {
    if (!is_main()) return;
    fmt::print("{}\n", line);
    std::fflush(stdout);
  }
  template <class... Args>
    requires(sizeof...(Args) > 0)
  void print(fmt::format_string<Args...> format, Args&&... args) const {
    print(fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  friend detail::GroupState& detail::state_of(const Group& group);
  friend Group detail::make_group(std::shared_ptr<detail::GroupState> state);

  explicit Group(std::shared_ptr<detail::GroupState> state) : state_(std::move(state)) {}

  static const char* name(Reduce reduce) {
    return reduce == Reduce::sum ? "sum" : (reduce == Reduce::min ? "min" : "max");
  }

  static std::string describe(const at::Tensor& tensor, std::size_t first_dimension = 0) {
    return fmt::format("{}[{}] on {}", c10::toString(tensor.scalar_type()),
                       fmt::join(tensor.sizes().slice(first_dimension), ", "),
                       tensor.is_cpu() ? "cpu" : "cuda");
  }

  static at::Tensor flat(const at::Tensor& tensor) {
    return tensor.detach().contiguous().as_strided({tensor.numel()}, {1});
  }

  static void write_back(const at::Tensor& values, const at::Tensor& tensor) {
    if (!values.is_alias_of(tensor)) tensor.detach().copy_(values.view(tensor.sizes()));
  }

  void require_dense(const at::Tensor& tensor, std::string_view call) const {
    detail::require(tensor.defined() && tensor.layout() == at::kStrided,
                    "Group::{}: the tensor is {}; give a dense one", call,
                    tensor.defined() ? "sparse" : "undefined");
    if (size() > 1 && !tensor.is_cpu() && tensor.device() != device()) {
      detail::fail("Group::{}: the tensor is on {}; move it to the CPU or to group.device(), {}", call,
                   tensor.device().str(), device().str());
    }
  }

  void require_root(int root) const {
    detail::require(root >= 0 && root < size(), "Group::broadcast: root is {}; give 0 to {}", root,
                    size() - 1);
  }

  detail::Channel& channel_for(const at::Tensor& tensor) const {
    return tensor.is_cpu() ? *state_->host_channel : *state_->device_channel;
  }

  template <class T>
  std::vector<T> gather_values(std::string_view call, const T& value) const {
    if (size() == 1) return std::vector<T>(1, value);
    std::vector<T> values;
    values.reserve(size());
    for (const auto& bytes : detail::exchange_payloads(*state_, call, detail::value_bytes(value))) {
      values.push_back(detail::value_from_bytes<T>(bytes));
    }
    return values;
  }

  template <class Work>
  auto in_turn(bool first, Work& work) const {
    if (!first) barrier();
    if constexpr (std::is_void_v<std::invoke_result_t<Work&>>) {
      work();
      if (first) barrier();
    } else {
      auto result = work();
      if (first) barrier();
      return result;
    }
  }

  std::shared_ptr<detail::GroupState> state_;
};

namespace detail {

inline GroupState& state_of(const Group& group) { return *group.state_; }
inline Group make_group(std::shared_ptr<GroupState> state) { return Group(std::move(state)); }

/// For the training step alone, so that a stray collective can never pair with gradients.
inline Channel& step_channel(const Group& group) {
  require<UsageError>(group.size() > 1, "Group: a group of one has no channel; skip the collective");
  return *state_of(group).step_channel;
}

inline void note_step(const Group& group, std::int64_t step) { state_of(group).whereabouts->step = step; }

/// Makes `launch` return interrupted_status on every rank, unless the job fails.
inline void mark_interrupted(const Group& group) { state_of(group).interrupted = true; }

/// Labels a scope of the main thread for failure reports. `where` must be a literal. Ranks that meet in a
/// collective of the Group must be in places of the same name.
class Place {
 public:
  Place(const Group& group, const char* where)
      : whereabouts_(state_of(group).whereabouts), outer_(whereabouts_->place.exchange(where)) {}
  Place(const Place&) = delete;
  Place& operator=(const Place&) = delete;
  ~Place() { whereabouts_->place = outer_; }

 private:
  std::shared_ptr<Whereabouts> whereabouts_;
  const char* outer_;
};

/// Collective. Unless all ranks give the same names and values in the same order, throws on all of them.
inline void require_agreement(const Group& group, const NamedTexts& named_values) {
  std::string mine;
  for (const auto& [name, value] : named_values)
    mine.append(name).append(1, '\0').append(value).append(1, '\0');
  if (group.all_reduce(group.broadcast(mine) == mine, Reduce::min)) return;

  std::vector<std::string> names;
  std::map<std::string, std::vector<std::string>> values;
  const auto texts = group.all_gather(mine);
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    std::istringstream text(texts[rank]);
    for (std::string name, value; std::getline(text, name, '\0') && std::getline(text, value, '\0');) {
      const auto [entry, is_new] = values.try_emplace(name, texts.size(), "(absent)");
      if (is_new) names.push_back(name);
      entry->second[rank] = value.empty() ? "(empty)" : value;
    }
  }
  std::string differences;
  int shown = 0;
  for (const auto& name : names) {
    const auto& by_rank = values[name];
    const bool differs = std::count(by_rank.begin(), by_rank.end(), by_rank[0]) != group.size();
    if (differs && shown++ < 5) differences += fmt::format("\n{} differs:{}", name, list_by_rank(by_rank));
  }
  fail<GroupError>("Group: the ranks disagree; start all of them with the same program, options and data{}",
                   differences.empty() ? "\nthey list the same things in different orders" : differences);
}

}  // namespace detail
}  // namespace lockstep
