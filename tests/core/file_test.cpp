#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/file.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace file_test {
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

TEST_CASE("a file gives back what was written, truncated and appended", "[core]") {
  const support::TempDir directory;
  File(directory / "a", File::Mode::write).write_all("first second");
  File file(directory / "a", File::Mode::append);
  file.truncate(6);
  file.write_all("third");
  file.sync();
  File(directory.path(), File::Mode::directory).sync();
  CHECK(file.size() == 11);
  CHECK(File(directory / "a").read_at(2, 9) == "rst third");
}

TEST_CASE("a file error names the path and the reason", "[core]") {
  const support::TempDir directory;
  support::write_file(directory / "short", "abc");
  REQUIRE(::mkfifo((directory / "pipe").c_str(), 0600) == 0);
  CHECK_THROWS_MATCHES(File(directory / "absent"), FileError, Says({"absent", "No such file"}));
  CHECK_THROWS_MATCHES(File(directory / "pipe"), FileError, Says({"pipe", "not a regular file"}));
  CHECK_THROWS_MATCHES(File(directory / "short").read_at(1, 5), FileError, Says({"short", "3 bytes"}));
  CHECK_THROWS_MATCHES(File(directory / "short").write_all("x"), FileError, Says({"cannot write", "short"}));
}

}  // namespace file_test
