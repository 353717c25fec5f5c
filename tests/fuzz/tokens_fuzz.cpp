// Any bytes are a token file whose tokens lie within it, or are refused.
#include <lockstep/data/detail/npy.hpp>
#include <lockstep/data/detail/token_formats.hpp>

#include <cstdlib>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace lockstep;
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  try {
    const auto format = detail::token_format(file.substr(0, detail::npy_header_limit), std::ssize(file),
                                             std::nullopt, "input");
    if (format.offset + format.count * format.width > std::ssize(file)) std::abort();
    std::vector<std::int64_t> tokens(static_cast<std::size_t>(format.count));
    detail::decode_tokens(format, file.data() + format.offset, tokens);
  } catch (const FileError&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
