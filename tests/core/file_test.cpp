#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/file.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace file_test {
using namespace lockstep;
using detail::File;
using support::Says;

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
