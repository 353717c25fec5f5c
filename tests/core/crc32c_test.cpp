#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/file.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace crc32c_test {
using namespace lockstep;
using detail::File;
using support::Says;

TEST_CASE("crc32c gives the published check values", "[core]") {
  CHECK(detail::crc32c("123456789", 9) == 0xE3069283);
  CHECK(detail::crc32c(std::string(32, '\0').data(), 32) == 0x8A9136AA);
  CHECK(detail::crc32c(std::string(32, '\xFF').data(), 32) == 0x62A8AB43);
  CHECK(detail::crc32c(nullptr, 0) == 0);
}

TEST_CASE("crc32c is the same with and without the instruction, however the bytes are split", "[core]") {
  std::string bytes;
  for (int i = 0; i < 100; ++i) bytes += static_cast<char>(i * 37);
  const auto whole = detail::crc32c_portable(bytes.data(), bytes.size());
  for (std::size_t cut = 0; cut <= bytes.size(); ++cut) {
    CHECK(detail::crc32c(bytes.data() + cut, bytes.size() - cut, detail::crc32c(bytes.data(), cut)) == whole);
  }
}

}  // namespace crc32c_test
