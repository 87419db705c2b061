// Any bytes either give an Error, or a config that reads back from its own text.
#include <absl/log/absl_check.h>

#include <optional>
#include <string_view>

#include "pipewright/error.h"
#include "proto/config.h"

namespace pipewright::proto {
namespace {

void check(std::string_view text) {
  std::optional<Config> config;
  try {
    config = parse_config(text);
    warnings(resolve(*config, 8));
  } catch (const Error& error) {
    ABSL_CHECK(*error.what() != '\0');
  }
  if (config) ABSL_CHECK_EQ(to_string(parse_config(to_string(*config))), to_string(*config));
}

}  // namespace
}  // namespace pipewright::proto

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  pipewright::proto::check({reinterpret_cast<const char*>(data), size});
  return 0;
}
