#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <system_error>

namespace lockstep::detail {

struct ListeningSocket {
  int descriptor = -1;
  int port = 0;
};

/// Left to itself, c10d's store listens on every interface. `address` is numeric. Port 0 takes a free one.
inline ListeningSocket listen_on(const std::string& address, int port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  require<GroupError>(::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) == 0,
                      "cannot listen on {}: it is no address", address);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  const int descriptor = ::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  // The port has the same place in both families.
  sockaddr_in6 bound{};
  socklen_t length = sizeof(bound);
  const int on = 1;
  if (descriptor < 0 || ::setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      ::bind(descriptor, found->ai_addr, found->ai_addrlen) != 0 || ::listen(descriptor, SOMAXCONN) != 0 ||
      ::getsockname(descriptor, reinterpret_cast<sockaddr*>(&bound), &length) != 0) {
    const auto reason = std::generic_category().message(errno);
    ::close(descriptor);
    fail<GroupError>("cannot listen on port {} of {}: {}", port, address, reason);
  }
  return {descriptor, ntohs(bound.sin6_port)};
}

inline ListeningSocket listen_on_loopback(int port) { return listen_on("127.0.0.1", port); }

/// This host's own address on its route to `host`. Sends nothing there.
inline std::optional<std::string> own_address_towards(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  // IPv4 first, so that hosts which order a name's addresses differently still choose one family.
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* target = found; target != nullptr; target = target->ai_next) {
      if (target->ai_family != family) continue;
      const int probe = ::socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
      sockaddr_storage own{};
      auto* generic = reinterpret_cast<sockaddr*>(&own);
      socklen_t length = sizeof(own);
      std::array<char, NI_MAXHOST> text{};
      const bool routed =
          probe >= 0 && ::connect(probe, target->ai_addr, target->ai_addrlen) == 0 &&
          ::getsockname(probe, generic, &length) == 0 &&
          ::getnameinfo(generic, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
      ::close(probe);
      if (routed) return text.data();
    }
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
