#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace pipewright {

namespace proto {
class Config;
}

// A Config says how a model is spread over the ranks of a job; docs/config.md lists the fields. It is a handle on a
// Protobuf message, so that programs need not share Pipewright's Protobuf version. Copies are independent.
class Config {
 public:
  Config();

  // Replaces a value. "assign" adds a pin instead, written MODULE:PARTITION.
  Config& set(std::string_view key, std::string_view value);
  // Returns text that parse_config reads back.
  std::string to_string() const;

  // These two are for the engine. The message is not part of the interface.
  explicit Config(const proto::Config& message);
  const proto::Config& message() const { return *message_; }

 private:
  std::shared_ptr<const proto::Config> message_;
};

// Reads a file that holds either the binary message or any text that parse_config reads.
Config load_config(const std::filesystem::path& file);
// Parses settings such as "partitions=4,pipeline=interleaved", Protobuf's text format, or JSON.
Config parse_config(std::string_view text);

}  // namespace pipewright
