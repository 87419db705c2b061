// Any bytes either give an Error, or an array that ends where the file does.
#include <absl/log/absl_check.h>

#include <sstream>
#include <string>

#include "cli/npy.h"
#include "pipewright/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  std::istringstream file(bytes);
  try {
    const pipewright::cli::IntegerArray array = pipewright::cli::read_npy_header(file, std::ssize(bytes));
    ABSL_CHECK(array.count >= 0 && array.offset + array.count * array.width == std::ssize(bytes));
  } catch (const pipewright::Error& error) {
    ABSL_CHECK(*error.what() != '\0');
  }
  return 0;
}
