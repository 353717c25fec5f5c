#include <lockstep/checkpoint/detail/manifest.hpp>

#include <cstdlib>

namespace {
using namespace lockstep::detail;

/// An accepted manifest means the same when it is written again.
void check(std::string_view text) {
  Manifest manifest;
  try {
    manifest = parse_manifest(text, "input");
  } catch (const lockstep::FileError&) {
    return;
  }
  const auto again = encode_manifest(manifest, "output");
  if (encode_manifest(parse_manifest(again, "output"), "output") != again) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string input(reinterpret_cast<const char*>(data), size);
  check(input);
  // A mutation breaks the checksum, so the input is also tried with a right one.
  const auto rest = input.substr(input.find('\n') + 1);
  check(manifest_first_line(rest) + rest);
  return 0;
}
