// A safetensors file starts with eight bytes of length, then JSON that says where each tensor's bytes are. This part
// reads what strangers wrote, and needs no LibTorch.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace pipewright {

inline constexpr int64_t kLongestHeader = 32 << 20;

struct StoredTensor {
  std::string dtype;  // The dtype has the format's spelling, such as "F32".
  std::vector<int64_t> shape;
  int64_t offset = 0;  // The offset counts from the start of the file.
  int64_t bytes = 0;

  bool operator==(const StoredTensor&) const = default;
};
using StoredTensors = std::map<std::string, StoredTensor>;

// Returns the bits of one element, or 0 for a dtype that is newer than this reader.
int element_bits(std::string_view dtype);

// `read` is asked only for bytes that the file has. The tensors that come back fill the rest of it exactly, and each
// whose dtype is known has the bytes that its shape needs. Otherwise this throws an Error, written to follow the file's
// name.
StoredTensors parse_header(int64_t file_bytes, absl::FunctionRef<std::string(int64_t offset, int64_t bytes)> read);

// Returns all that comes before the bytes of these tensors, which follow in the order given. Their offsets are ignored.
std::string format_header(const std::vector<std::pair<std::string, StoredTensor>>& tensors);

}  // namespace pipewright
