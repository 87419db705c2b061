// Any bytes either give an Error, or tensors that lie within the file.
#include <absl/log/absl_check.h>

#include <string_view>

#include "checkpoint/safetensors_header.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

void check(std::string_view file) {
  const auto inside = [&](int64_t offset, int64_t bytes) {
    ABSL_CHECK(offset >= 0 && bytes >= 0 && offset + bytes <= std::ssize(file));
    return std::string(file.substr(offset, bytes));
  };
  try {
    for (const auto& [name, tensor] : parse_header(std::ssize(file), inside)) inside(tensor.offset, tensor.bytes);
  } catch (const Error& error) {
    ABSL_CHECK(*error.what() != '\0');
  }
}

}  // namespace
}  // namespace pipewright

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  pipewright::check(bytes);
  // Again with the right length in front, which mutations would seldom keep.
  const uint64_t length = bytes.rfind('}') + 1;
  pipewright::check(std::string(reinterpret_cast<const char*>(&length), sizeof length) + bytes);
  return 0;
}
