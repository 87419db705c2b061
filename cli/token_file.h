#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string_view>

#include "cli/npy.h"

namespace pipewright::cli {

// Training data as one long run of token ids, read from disk as it is needed: a .npy array of integers, a .bin file of
// little-endian uint16, or any other file with each byte as an id. Every Error names the file.
class TokenFile {
 public:
  // An Error unless the file holds a sequence and the token after it.
  TokenFile(std::filesystem::path path, int64_t vocabulary, int64_t sequence_length);

  int64_t size() const { return array_.count; }

  bool holds_bytes() const { return array_.width == 1; }

  // Fills `ids` from position `first` on. An Error if one lies outside the vocabulary.
  void read(int64_t first, std::span<int64_t> ids);
  // The same check on the whole file.
  void check_ids();

 private:
  IntegerArray find_array();
  [[noreturn]] void refuse(std::string_view reason) const;

  std::filesystem::path path_;
  int64_t vocabulary_;
  std::ifstream file_;
  IntegerArray array_;
};

}  // namespace pipewright::cli
