#pragma once

#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/report/detail/record_file.hpp>
#include <lockstep/report/record.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <istream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {

template <class T>
std::string bytes_of_number(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

/// As much of the protocol buffer encoding as TensorBoard's `Event` needs. Fields are given by number.
struct ProtoMessage {
  std::string bytes;

  ProtoMessage& integer(int field, std::int64_t value) {
    key(field, 0);
    varint(static_cast<std::uint64_t>(value));
    return *this;
  }

  template <std::floating_point T>
  ProtoMessage& real(int field, T value) {
    key(field, sizeof(T) == 8 ? 1 : 5);
    bytes += bytes_of_number(value);
    return *this;
  }

  /// A string, or the bytes of a nested message.
  ProtoMessage& text(int field, std::string_view value) {
    key(field, 2);
    varint(value.size());
    bytes += value;
    return *this;
  }

 private:
  void key(int field, int wire_type) { bytes += static_cast<char>(field * 8 + wire_type); }

  void varint(std::uint64_t value) {
    for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
    bytes += static_cast<char>(value);
  }
};

/// TFRecord's masked checksum.
inline std::string event_checksum(std::string_view bytes) {
  return bytes_of_number(std::rotr(crc32c(bytes.data(), bytes.size()), 15) + 0xA282EAD8U);
}

/// The numbers of the fields of `Event` that we fill, besides its time and step.
enum class EventField { file_version = 3, summary = 5, session_log = 7 };

/// One TFRecord: the length, the event, and a checksum after each.
inline std::string event_record(double wall_time, std::int64_t step, EventField field,
                                std::string_view value) {
  ProtoMessage event;
  event.real(1, wall_time).integer(2, step).text(static_cast<int>(field), value);
  const auto length = bytes_of_number(static_cast<std::uint64_t>(event.bytes.size()));
  return length + event_checksum(length) + event.bytes + event_checksum(event.bytes);
}

struct EventHead {
  std::int64_t step;
  bool is_summary;
};

/// Reads one record that event_record wrote. Nothing at the end, or if it is torn.
inline std::optional<EventHead> read_event(std::istream& bytes, std::int64_t& offset) {
  const auto read_checked = [&](std::size_t size) -> std::optional<std::string> {
    std::string data(size + 4, '\0');
    if (!bytes.read(data.data(), std::ssize(data))) return std::nullopt;
    if (!data.ends_with(event_checksum({data.data(), size}))) return std::nullopt;
    data.resize(size);
    return data;
  };
  constexpr std::size_t step_at = 10;  // After the time, and the keys of both.
  constexpr std::uint64_t largest_event = 1 << 26;

  const auto header = read_checked(8);
  if (!header) return std::nullopt;
  std::uint64_t length = 0;
  header->copy(reinterpret_cast<char*>(&length), sizeof length);
  const auto event = length > step_at && length <= largest_event ? read_checked(length) : std::nullopt;
  if (!event) return std::nullopt;

  std::uint64_t step = 0;
  auto next = step_at;
  for (int shift = 0; shift < 63 && next < length; shift += 7) {
    const auto byte = static_cast<std::uint64_t>(static_cast<unsigned char>((*event)[next++]));
    step |= (byte & 127) << shift;
    if (byte < 128) break;
  }
  offset += static_cast<std::int64_t>(length) + 16;
  return EventHead{static_cast<std::int64_t>(step),
                   (*event)[next] >> 3 == static_cast<int>(EventField::summary)};
}

inline std::optional<std::int64_t> scan_events(std::istream& bytes, std::int64_t steps) {
  std::int64_t kept = 0;
  std::int64_t offset = 0;
  while (const auto event = read_event(bytes, offset)) {
    if (event->step > steps) break;
    kept = offset;
  }
  return kept;
}

/// Scalars for TensorBoard. Each start writes a new file, since a running TensorBoard never reads a part of
/// a file twice. Earlier files of ours lose their stale steps, and files of others are left alone.
class EventLog {
 public:
  EventLog(const std::filesystem::path& folder, std::int64_t steps_done)
      : records_(folder / fmt::format("{}{}{}", prefix, trim(folder, steps_done), suffix)) {
    // The start of a session makes a running TensorBoard forget what it has read from that step on.
    const auto start = ProtoMessage().integer(1, 1).bytes;
    records_.append(event_record(now(), 0, EventField::file_version, "brain.Event:2") +
                    event_record(now(), steps_done + 1, EventField::session_log, start));
  }

  void write(const StepRecord& record) {
    records_.append(event_record(now(), record.step, EventField::summary, summary_of(record)));
  }

  /// A summary begins with these two, each of which takes its tag and 9 bytes.
  static constexpr std::size_t loss_and_lr_bytes = std::string_view("losslr").size() + 18;

  static std::string summary_of(const StepRecord& record) {
    ProtoMessage summary;
    const auto add = [&](std::string_view tag, auto value) {
      summary.text(1, ProtoMessage().text(1, tag).real(2, static_cast<float>(value)).bytes);
    };
    add("loss", record.loss);
    add("lr", record.lr);
    add("global_batch", record.global_batch);
    add("samples", record.samples);
    add("epoch", record.epoch);
    if (record.tokens > 0) add("tokens", record.tokens);
    for (const auto& [name, value] : record.metrics) add(name, value);
    return summary.bytes;
  }

  /// Those that lockstep wrote, oldest first.
  static std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder) {
    std::vector<std::filesystem::path> ours;
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      if (stamp_of(entry.path().filename().native())) ours.push_back(entry.path());
    }
    if (error && error != std::errc::no_such_file_or_directory) fail_on_file("list", folder, error.value());
    std::ranges::sort(ours);
    return ours;
  }

  /// The latest step that has values, or 0.
  static std::int64_t last_step_in(const std::filesystem::path& folder) {
    std::int64_t last = 0, offset = 0;
    for (const auto& path : files_in(folder)) {
      std::ifstream bytes(path, std::ios::binary);
      while (const auto event = read_event(bytes, offset)) last = event->is_summary ? event->step : last;
    }
    return last;
  }

  /// TensorBoard shows a subfolder as a run of its own.
  static void move_files(const std::filesystem::path& from, const std::filesystem::path& to) {
    std::error_code error;
    std::filesystem::create_directory(to, error);
    for (const auto& path : files_in(from)) {
      if (!error) std::filesystem::rename(path, to / path.filename(), error);
    }
    if (error) fail_on_file("move the earlier events to", to, error.value());
  }

  void sync() { records_.sync(); }

 private:
  static constexpr std::string_view prefix = "events.out.tfevents.";
  static constexpr std::string_view suffix = ".lockstep";

  static double now() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  }

  /// The number in the name of a file of ours.
  static std::optional<std::int64_t> stamp_of(std::string_view name) {
    if (!name.starts_with(prefix)) return std::nullopt;
    name.remove_prefix(prefix.size());
    if (!name.ends_with(suffix)) return std::nullopt;
    name.remove_suffix(suffix.size());
    return parse_integer<std::uint32_t>(name);
  }

  /// Returns the stamp for a new file. Files are read in the order of their names, so it is the time only if
  /// that is after every earlier stamp.
  static std::int64_t trim(const std::filesystem::path& folder, std::int64_t steps_done) {
    auto next = static_cast<std::int64_t>(now());
    auto ours = files_in(folder);
    for (const auto& path : ours) next = std::max(next, *stamp_of(path.filename().native()) + 1);

    const auto has_steps = [](const auto& path) { return holds_steps(File(path), scan_events, "events"); };
    if (steps_done == 0 && std::ranges::any_of(ours, has_steps)) {
      const auto aside = unused_name(folder / "earlier-");
      move_files(folder, aside);
      warn("Reporter: this run is a new one, so the earlier events are moved to {}", aside.string());
      ours.clear();
    }
    for (const auto& path : ours) {
      File earlier(path, File::Mode::append);
      drop_later_records(earlier, steps_done, scan_events, "events");
    }
    return next;
  }

  RecordFile records_;
};

}  // namespace lockstep::detail
