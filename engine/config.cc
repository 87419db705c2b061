#include "pipewright/config.h"

#include "proto/config.h"

namespace pipewright {

Config::Config() : Config(proto::Config()) {}
Config::Config(const proto::Config& message) : message_(std::make_shared<proto::Config>(message)) {}

Config& Config::set(std::string_view key, std::string_view value) {
  auto changed = std::make_shared<proto::Config>(*message_);
  proto::set_field(*changed, key, value);
  message_ = std::move(changed);
  return *this;
}

std::string Config::to_string() const { return proto::to_string(*message_); }

Config load_config(const std::filesystem::path& file) { return Config(proto::load_config(file)); }
Config parse_config(std::string_view text) { return Config(proto::parse_config(text)); }

}  // namespace pipewright
