// These functions choose the addresses that a job uses. Nothing in a job ever listens on all interfaces.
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

  // Parses HOST:PORT or [IPV6]:PORT.
  static std::optional<Endpoint> parse(std::string_view text);
  std::string to_string() const;
};

std::string host_name();
// Returns whether the host is "localhost" or a loopback address, as opposed to a name that happens to resolve to one.
bool is_loopback(const std::string& host);

// Returns whether the endpoint's host resolves to a loopback address on this machine.
bool leads_to_loopback(const Endpoint& endpoint);

// Returns this machine's address in a job of several machines: that of `interface` or, if that is empty, the one that
// leads to `rendezvous`.
std::string own_address(const Endpoint& rendezvous, const std::string& interface);

// Returns the network interface that has this address, or "lo" if none has it.
std::string interface_of(const std::string& address);

// Returns a socket that is bound to `endpoint`. Port 0 is replaced with a free one.
int bind_to(Endpoint& endpoint);

}  // namespace pipewright
