#include "launcher/network.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <system_error>

#include "pipewright/error.h"

namespace pipewright {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

Endpoint numeric(const sockaddr* address) {
  char host[NI_MAXHOST] = "";
  char port[NI_MAXSERV] = "0";
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6), host, sizeof host,
              port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
  return {host, static_cast<uint16_t>(std::stoi(port))};
}

Endpoint endpoint_of(int socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &length);
  return numeric(reinterpret_cast<sockaddr*>(&address));
}

auto resolve(const Endpoint& endpoint) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(endpoint.host.c_str(), absl::StrCat(endpoint.port).c_str(), &hints, &found);
      error != 0) {
    throw Error(absl::StrCat("cannot look up the rendezvous host ", endpoint.host, ": ", gai_strerror(error),
                             ". Check its spelling, or give its address."));
  }
  return std::unique_ptr<addrinfo, void (*)(addrinfo*)>(found, freeaddrinfo);
}

// Returns the addresses of each interface, with the IPv4 addresses first.
std::multimap<std::string, std::string> own_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw Error(absl::StrCat("cannot list the network interfaces: ", last_error(), "."));
  const absl::Cleanup release = [&] { freeifaddrs(first); };
  std::multimap<std::string, std::string> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family)
        addresses.emplace(entry->ifa_name, numeric(entry->ifa_addr).host);
    }
  }
  return addresses;
}

std::string address_of(const std::string& interface) {
  const auto addresses = own_addresses();
  if (addresses.contains(interface)) return addresses.lower_bound(interface)->second;
  throw Error(absl::StrCat(host_name(), " has no network interface ", interface, " with an address. Choose one of ",
                           absl::StrJoin(addresses, ", ", absl::PairFormatter(" at ")), "."));
}

}  // namespace

std::optional<Endpoint> Endpoint::parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  int port = 0;
  if (colon == 0 || colon == std::string_view::npos || !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 1 ||
      port > UINT16_MAX)
    return std::nullopt;
  return Endpoint{std::string(absl::StripSuffix(absl::StripPrefix(text.substr(0, colon), "["), "]")),
                  static_cast<uint16_t>(port)};
}

std::string Endpoint::to_string() const {
  return host.find(':') == std::string::npos ? absl::StrCat(host, ":", port) : absl::StrCat("[", host, "]:", port);
}

std::string host_name() {
  char name[256] = "";
  gethostname(name, sizeof name - 1);
  return name;
}

bool is_loopback(const std::string& host) { return host == "localhost" || host == "::1" || host.starts_with("127."); }

bool leads_to_loopback(const Endpoint& endpoint) { return is_loopback(numeric(resolve(endpoint)->ai_addr).host); }

std::string own_address(const Endpoint& rendezvous, const std::string& interface) {
  if (!interface.empty()) return address_of(interface);
  // Connecting a datagram socket sends nothing, but makes the kernel choose a route.
  const auto target = resolve(rendezvous);
  const int probe = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const absl::Cleanup release = [&] { close(probe); };
  if (probe < 0 || connect(probe, target->ai_addr, target->ai_addrlen) != 0) {
    throw Error(absl::StrCat(host_name(), " has no route to the rendezvous at ", rendezvous.to_string(), ": ",
                             last_error(), ". Check the address."));
  }
  std::string address = endpoint_of(probe).host;
  if (is_loopback(address) && !is_loopback(rendezvous.host)) {
    throw Error(absl::StrCat("on ", host_name(), " the rendezvous host ", rendezvous.host, " resolves to ",
                             numeric(target->ai_addr).host,
                             ", which no other machine can reach. Give its address instead, or name the interface to "
                             "use in PIPEWRIGHT_INTERFACE."));
  }
  return address;
}

std::string interface_of(const std::string& address) {
  for (const auto& [interface, own] : own_addresses()) {
    if (own == address) return interface;
  }
  return "lo";
}

int bind_to(Endpoint& endpoint) {
  const auto address = resolve(endpoint);
  const int listener = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
      bind(listener, address->ai_addr, address->ai_addrlen) != 0) {
    const char* remedy =
        errno == EADDRINUSE
            ? "Another job has that port, or two machines take themselves for the first. Choose another port."
            : "Is that interface up?";
    const std::string reason = last_error();
    close(listener);
    throw Error(absl::StrCat("cannot listen on ", endpoint.to_string(), ": ", reason, ". ", remedy));
  }
  endpoint = endpoint_of(listener);
  return listener;
}

}  // namespace pipewright
