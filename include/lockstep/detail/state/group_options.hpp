#pragma once

#include <lockstep/detail/base/resume_changes.hpp>
#include <lockstep/detail/state/objects.hpp>
#include <lockstep/detail/state/state_io.hpp>
#include <lockstep/detail/step/optimizer_fields.hpp>

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <torch/optim/optimizer.h>

#include <map>
#include <string>

namespace lockstep::detail {

inline void write_fields(const StateWriter& writer, const OptimizerFields& fields) {
  for (const auto& [name, number] : fields.numbers) writer.field(name).number(*number);
  for (const auto& [name, flag] : fields.flags) writer.field(name).boolean(*flag);
  for (const auto& [name, tensor] : fields.tensors) writer.field(name).tensor(*tensor);
  if (fields.step != nullptr) writer.field("step").integer(*fields.step);
}

/// The options of one parameter group, by name. A flag is 0 or 1.
using GroupOptions = std::map<std::string, double>;

/// With no `kind`, only the rate is known, and only if the options override `get_lr`.
inline GroupOptions options_of(torch::optim::OptimizerOptions& options, const OptimizerKind* kind) {
  GroupOptions values;
  if (kind != nullptr) {
    const auto fields = kind->option_fields(options);
    for (const auto& [name, number] : fields.numbers) values[name] = *number;
    for (const auto& [name, flag] : fields.flags) values[name] = *flag ? 1 : 0;
    return values;
  }
  try {
    return {{"lr", options.get_lr()}};
  } catch (const c10::Error&) {
    return {};
  }
}

inline void set_options(torch::optim::OptimizerOptions& options, const OptimizerKind* kind,
                        const GroupOptions& values) {
  if (kind != nullptr) {
    const auto fields = kind->option_fields(options);
    for (const auto& [name, number] : fields.numbers) *number = values.at(name);
    for (const auto& [name, flag] : fields.flags) *flag = values.at(name) != 0;
  } else if (values.contains("lr") && options_of(options, kind) != values) {
    options.set_lr(values.at("lr"));
  }
}

/// The options that a group has, and those that the program `asked` for at its start.
inline void write_options(const StateWriter& writer, torch::optim::OptimizerOptions& options,
                          const OptimizerKind* kind, GroupOptions asked) {
  if (kind != nullptr) {
    write_fields(writer, kind->option_fields(options));
  } else {
    for (const auto& [name, value] : options_of(options, kind)) writer.field(name).number(value);
  }
  write_state(writer.field("asked"), asked);
}

inline GroupOptions saved_options(const StateReader& reader, torch::optim::OptimizerOptions& options,
                                  const OptimizerKind* kind) {
  GroupOptions values;
  if (kind != nullptr) {
    const auto fields = kind->option_fields(options);
    for (const auto& [name, number] : fields.numbers) values[name] = reader.field(name).number();
    for (const auto& [name, flag] : fields.flags) values[name] = reader.field(name).boolean() ? 1 : 0;
  } else if (reader.has("lr")) {
    values["lr"] = reader.field("lr").number();
  }
  return values;
}

/// Gives a group its saved options, but for those that the program now asks for otherwise and may change.
/// Requests are compared with requests, since options may have changed during the run.
inline void read_options(const StateReader& reader, torch::optim::OptimizerOptions& options,
                         const OptimizerKind* kind, GroupOptions& asked, const void* optimizer) {
  auto values = saved_options(reader, options, kind);
  const auto asked_before =
      reader.has("asked") ? read_new_state<GroupOptions>(reader.field("asked")) : values;
  if (!reader.applies()) return;
  for (auto& [name, value] : asked) {
    if (!asked_before.contains(name)) continue;
    const auto before = asked_before.at(name);
    if (reader.changes().decide({name, fmt::format("{} of {}", name, reader.path()), fmt::to_string(before),
                                 fmt::to_string(value), Otherwise::keep_saved, optimizer})) {
      values[name] = value;
    } else {
      value = before;
    }
  }
  set_options(options, kind, values);
}

}  // namespace lockstep::detail
