#pragma once

#include <lockstep/comm/connect.hpp>
#include <lockstep/comm/detail/c10d.hpp>
#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/placement.hpp>
#include <lockstep/comm/detail/session.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/device.hpp>

#include <fmt/format.h>

#include <array>
#include <exception>
#include <memory>
#include <string>
#include <utility>

namespace lockstep {
namespace detail {

inline std::string broadcast_text(const BroadcastBytes& broadcast, const std::string& text, int root) {
  std::array<char, 1024> bytes{};
  text.copy(bytes.data(), bytes.size() - 1);
  broadcast(bytes, root);
  return {bytes.begin(), std::ranges::find(bytes, '\0')};
}

/// Collective. Stops at the first rank that is elsewhere.
inline bool share_loopback(const BroadcastBytes& broadcast, int size) {
  const auto own = network_identity();
  const auto first = broadcast_text(broadcast, own, 0);
  for (int rank = 1; rank < size; ++rank) {
    if (broadcast_text(broadcast, own, rank) != first) return false;
  }
  return true;
}

/// Collective. Rank 0 serves a store on a free port, and tells the others.
inline std::unique_ptr<Session> join_by_broadcast(const Membership& member, const BroadcastBytes& broadcast,
                                                  const SessionOptions& options, const std::string& address) {
  Endpoint endpoint{.one_host = share_loopback(broadcast, member.size)};
  endpoint.host = endpoint.one_host
                      ? loopback_address
                      : broadcast_text(broadcast, address.empty() ? own_affinity().host.data() : address, 0);
  StorePtr store;
  std::string port_or_error;
  if (member.rank == 0) {
    try {
      const SigpipeBlock no_sigpipe;
      auto own = endpoint;
      if (!address_to_serve(own)) own.host = loopback_address;
      store = open_store(own, /*serve=*/true, options.start_timeout);
      port_or_error = std::to_string(own.port);
    } catch (const std::exception& error) {
      port_or_error = message_of(error);
    }
  }
  port_or_error = broadcast_text(broadcast, port_or_error, 0);
  endpoint.port = parse_integer<int>(port_or_error).value_or(0);
  require<GroupError>(endpoint.port > 0,
                      "connect: rank 0 gave no port, but \"{}\"; check it, and the broadcast function",
                      port_or_error);
  auto known = member;
  if (endpoint.one_host) known.local_size = member.size;
  return std::make_unique<Session>(options, known, endpoint, std::move(store));
}

}  // namespace detail

LOCKSTEP_INLINE Connection::Connection(std::unique_ptr<detail::Session> session, Group group)
    : session_(std::move(session)),
      group_(std::move(group)),
      exceptions_at_start_(std::uncaught_exceptions()) {}

LOCKSTEP_INLINE Connection::Connection(Connection&& other) noexcept
    : session_(std::move(other.session_)),
      group_(std::move(other.group_)),
      exceptions_at_start_(other.exceptions_at_start_) {}

LOCKSTEP_INLINE Connection::~Connection() {
  if (!session_) return;
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    session_->abandon(
        fmt::format("rank {} failed: an exception left the scope of its connection", group_.rank()));
    return;
  }
  try {
    close();
  } catch (const std::exception& error) {
    detail::warn("Connection: the job did not end in good order: {}", error.what());
  }
}

LOCKSTEP_INLINE void Connection::close() {
  if (const auto session = std::move(session_)) session->finish(/*interrupted=*/false);
}

LOCKSTEP_INLINE Connection connect(int rank, int size, const BroadcastBytes& broadcast,
                                   const ConnectOptions& options) {
  detail::require(rank >= 0 && rank < size,
                  "connect: rank is {} and size is {}; ranks count from 0 to one less than the size", rank,
                  size);
  detail::require(broadcast || size == 1, "connect: the broadcast function is empty; give one");
  const detail::SessionOptions session_options{{.device = options.device,
                                                .backend = options.backend,
                                                .timeout = options.timeout,
                                                .start_timeout = options.start_timeout,
                                                .network_interface = options.network_interface,
                                                .main_first_timeout = options.main_first_timeout,
                                                .silence_timeout = options.silence_timeout},
                                               options.exit_on_failure,
                                               options.gpu};
  detail::validate_launch(session_options, "connect");
  const detail::Membership member{
      .launcher = detail::Launcher::host, .rank = rank, .size = size, .source = "the arguments of connect"};
  auto session =
      size > 1 ? detail::join_by_broadcast(member, broadcast, session_options, options.address) : nullptr;
  auto group =
      session ? session->open_group() : Group::single(detail::choose_device(session_options, member));
  detail::state_of(group).host_keeps_signals = !options.catch_signals;
  if (options.keep_freed_memory && group.device().is_cpu()) detail::keep_freed_memory();
  return {std::move(session), std::move(group)};
}

}  // namespace lockstep
