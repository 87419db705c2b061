#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string_view>

#include "cli/token_formats.h"

namespace pipewright::cli {

// Training data as one long run of token ids, read from disk as it is needed. token_formats.h has the kinds of file.
// Every Error names the file.
class TokenFile {
 public:
  // An Error unless the file holds a sequence and the token after it. `dtype` is the type of its ids, or empty.
  TokenFile(std::filesystem::path path, int64_t vocabulary, int64_t sequence_length, std::string_view dtype = "");

  int64_t size() const { return array_.count; }
  bool is_text() const { return array_.is_text; }
  bool holds_bytes() const { return array_.width == 1; }

  // Fills `ids` from position `first` on. An Error if one lies outside the vocabulary.
  void read(int64_t first, std::span<int64_t> ids);
  // The same check on the whole file.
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
