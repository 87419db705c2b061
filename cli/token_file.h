#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string_view>

#include "cli/token_formats.h"

namespace pipewright::cli {

// A TokenFile presents training data as one long run of token ids, and reads them from disk as they are needed.
// token_formats.h describes the kinds of file. Every Error names the file.
class TokenFile {
 public:
  // Throws an Error unless the file holds a sequence and the token after it. `dtype` is the type of its ids, or empty.
  TokenFile(std::filesystem::path path, int64_t vocabulary, int64_t sequence_length, std::string_view dtype = "");

  int64_t size() const { return array_.count; }
  bool is_text() const { return array_.is_text; }
  bool holds_bytes() const { return array_.width == 1; }

  // Fills `ids` from position `first` on. Throws an Error if an id lies outside the vocabulary.
  void read(int64_t first, std::span<int64_t> ids);
  // Throws an Error if any id in the file lies outside the vocabulary.
  void check_ids();
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  int64_t open();

  std::filesystem::path path_;
  int64_t vocabulary_;
  std::ifstream file_;
  IntegerArray array_;
};

}  // namespace pipewright::cli
