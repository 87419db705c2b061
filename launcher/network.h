// Which addresses a job uses. Nothing in it ever listens on all interfaces.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace pipewright {

inline constexpr const char* kLoopback = "127.0.0.1";

struct Endpoint {
  std::string host;
  uint16_t port = 0;

  // From HOST:PORT or [IPV6]:PORT.
  static std::optional<Endpoint> parse(std::string_view text);
  std::string to_string() const;
};

std::string host_name();
// Whether it is "localhost" or a loopback address, as opposed to a name that happens to resolve to one.
bool is_loopback(const std::string& host);

// Whether its host resolves to a loopback address on this machine.
bool leads_to_loopback(const Endpoint& endpoint);

// This machine's address in a job of several: that of `interface`, or without one, the one that leads to `rendezvous`.
std::string own_address(const Endpoint& rendezvous, const std::string& interface);

// The one that has this address.
std::string interface_of(const std::string& address);

// A socket that is bound to `endpoint`. Port 0 is replaced with a free one.
int bind_to(Endpoint& endpoint);

}  // namespace pipewright
