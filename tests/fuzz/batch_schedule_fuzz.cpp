#include <lockstep/plan/rampup.hpp>

#include <cstdlib>

namespace {

void exercise(const lockstep::BatchSchedule& schedule) {
  if (schedule.stages().size() > 8) return;
  if (lockstep::BatchSchedule::parse(schedule.describe()) != schedule) std::abort();
  const lockstep::RampupBatchManager manager(schedule);
  if (lockstep::RampupBatchManager(schedule, manager.ramp_steps()).ramping()) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using lockstep::BatchSchedule;
  if (size == 0) return 0;
  const std::string_view text(reinterpret_cast<const char*>(data) + 1, size - 1);
  const auto rule = static_cast<lockstep::RampRule>(data[0] >> 1 & 1);
  try {
    exercise((data[0] & 1) == 0 ? BatchSchedule::parse(text, 1 + data[0] / 4)
                                : BatchSchedule::parse_ramp(text, 64, rule));
  } catch (const lockstep::OptionError&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
