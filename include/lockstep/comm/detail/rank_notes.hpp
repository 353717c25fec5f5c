#pragma once

#include <lockstep/comm/detail/activity.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <span>
#include <system_error>

namespace lockstep::detail {

/// The RankNotes of a local job, in memory that its launcher and ranks share, so that they outlast a rank
/// that is killed.
class SharedNotes {
 public:
  /// The ranks inherit the descriptor.
  explicit SharedNotes(int ranks) : descriptor_(::memfd_create("lockstep", 0)) {
    if (descriptor_ < 0 || ::ftruncate(descriptor_, static_cast<off_t>(ranks * sizeof(RankNotes))) != 0)
      fail_to_share();
    notes_ = map(descriptor_, ranks);
  }
  SharedNotes(const SharedNotes&) = delete;
  SharedNotes& operator=(const SharedNotes&) = delete;
  ~SharedNotes() {
    ::munmap(notes_.data(), notes_.size_bytes());
    ::close(descriptor_);
  }

  int descriptor() const { return descriptor_; }
  std::span<const RankNotes> by_rank() const { return notes_; }

  /// For a rank, once. Its notes stay for as long as the process.
  static RankNotes& take_own(int descriptor, int rank) {
    auto& own = map(descriptor, rank + 1).back();
    ::close(descriptor);
    return own;
  }

 private:
  [[noreturn]] static void fail_to_share() {
    fail<GroupError>("launch: cannot share memory between the ranks and their launcher: {}",
                     std::generic_category().message(errno));
  }

  static std::span<RankNotes> map(int descriptor, std::size_t ranks) {
    void* memory =
        ::mmap(nullptr, ranks * sizeof(RankNotes), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) fail_to_share();
    return {static_cast<RankNotes*>(memory), ranks};
  }

  int descriptor_;
  std::span<RankNotes> notes_;
};

}  // namespace lockstep::detail
