// Any bytes are refused, or give lines that do not depend on the size of a read or on where reading starts.
#include <lockstep/data/detail/file_offsets.hpp>
#include <lockstep/data/detail/line_reader.hpp>

#include <cstdlib>
#include <vector>

namespace {
using namespace lockstep::detail;

LineReader reader_of(std::string_view text, std::size_t chunk, TextPosition start = {}) {
  const auto read = [=](std::int64_t offset) { return text.substr(static_cast<std::size_t>(offset), chunk); };
  return {read, TextFormat(text), "input", start};
}
}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  auto reader = reader_of(text, 4096);
  const auto next = [&](std::string& line) {
    try {
      return reader.next(line);
    } catch (const lockstep::FileError&) {
      return false;
    }
  };
  for (std::string line, again; next(line);) {
    if (!reader_of(text, 4, reader.line_start()).next(again) || again != line) std::abort();
  }
  return 0;
}
