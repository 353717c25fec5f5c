#include "support/faults.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <exception>

#include "support/files.hpp"

namespace {
std::atomic<int> lock_error = 0;
}

// Takes the place of the C library's.
extern "C" int flock(int descriptor, int operation) noexcept {
  if (lock_error == 0) return static_cast<int>(::syscall(SYS_flock, descriptor, operation));
  errno = lock_error;
  return -1;
}

namespace support {

std::string told_by(const std::function<void()>& call) {
  const TempDir folder;
  const int original = ::dup(STDERR_FILENO);
  const int file = ::open((folder / "told").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  ::dup2(file, STDERR_FILENO);
  ::close(file);
  std::exception_ptr failure;
  try {
    call();
  } catch (...) {
    failure = std::current_exception();
  }
  ::dup2(original, STDERR_FILENO);
  ::close(original);
  if (failure) std::rethrow_exception(failure);
  return read_file(folder / "told");
}

FailingLocks::FailingLocks(int code) { lock_error = code; }
FailingLocks::~FailingLocks() { lock_error = 0; }

}  // namespace support
