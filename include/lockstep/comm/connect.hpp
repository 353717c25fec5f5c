#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace lockstep {
namespace detail {

class Session;

}  // namespace detail

/// Collective, as MPI_Bcast is: gives all ranks the `bytes` of `root`. All pass the same size.
using BroadcastBytes = std::function<void(std::span<char> bytes, int root)>;

/// Keeps a group's connections open.
class Connection {
 public:
  Connection(Connection&&) noexcept;
  /// Closes, and only warns if that fails. During an exception it fails the job instead, so that the other
  /// ranks get a GroupError.
  ~Connection();

  const Group& group() const { return group_; }

  /// Collective. Waits for the other ranks, and throws if the job has failed. A second call does nothing.
  void close();

 private:
  friend Connection connect(int rank, int size, const BroadcastBytes& broadcast,
                            const ConnectOptions& options);

  Connection(std::unique_ptr<detail::Session> session, Group group);

  std::unique_ptr<detail::Session> session_;  ///< None in a group of one.
  Group group_;
  int exceptions_at_start_;
};

/// Collective. Makes a group of processes that the program has started itself. `broadcast` is used only
/// within this call. The program's signals, threads, allocator and exit stay its own, unless the options say
/// otherwise.
[[nodiscard]] Connection connect(int rank, int size, const BroadcastBytes& broadcast,
                                 const ConnectOptions& options = {});

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/comm/connect_inl.hpp>
#endif
