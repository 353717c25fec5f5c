// What a resume keeps of a log or an event file lies within it, and a second resume keeps all of that.
#include <lockstep/report/detail/json_log.hpp>
#include <lockstep/report/detail/record_file.hpp>
#include <lockstep/report/detail/tensorboard.hpp>

#include <cstdlib>
#include <sstream>

namespace {

void check_scan(lockstep::detail::RecordScan scan, const std::string& bytes) {
  std::istringstream whole(bytes);
  const auto kept = scan(whole, 100).value_or(0);
  if (kept > std::ssize(bytes)) std::abort();
  std::istringstream trimmed(bytes.substr(0, static_cast<std::size_t>(kept)));
  if (scan(trimmed, 100).value_or(0) != kept) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace lockstep::detail;
  const std::string bytes(data, data + size);
  const auto line = json_line(as_reported({.step = 1, .metrics = {{bytes, 1}}}));
  if (!nlohmann::json::accept(line)) std::abort();

  check_scan(scan_json_log, bytes);
  check_scan(scan_json_log, line + bytes);
  check_scan(scan_events, bytes);
  const auto length = bytes_of_number(static_cast<std::uint64_t>(size));
  check_scan(scan_events, length + event_checksum(length) + bytes + event_checksum(bytes));
  return 0;
}
