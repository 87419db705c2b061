#include "cli/token_file.h"

#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>
#include <vector>

#include "pipewright/error.h"

namespace pipewright::cli {
namespace {

int64_t decode(const char* bytes, const IntegerArray& array) {
  uint64_t bits = 0;
  for (int i = 0; i < array.width; ++i) {
    bits = bits << 8 | static_cast<uint8_t>(bytes[array.is_big_endian ? i : array.width - 1 - i]);
  }
  const int unused = array.is_signed ? 64 - 8 * array.width : 0;
  return static_cast<int64_t>(bits << unused) >> unused;
}

}  // namespace

TokenFile::TokenFile(std::filesystem::path path, int64_t vocabulary, int64_t sequence_length, std::string_view dtype)
    : path_(std::move(path)), vocabulary_(vocabulary) {
  try {
    const int64_t bytes = open();
    array_ = find_ids(path_, file_, bytes, vocabulary, dtype);
  } catch (const Error& error) {
    refuse(error.what());
  }
  if (size() <= sequence_length) {
    refuse(absl::StrCat("it has ", size(), " tokens, but a sequence and the token after it take ", sequence_length + 1,
                        ". Give more data, or lower --sequence-length."));
  }
}

// Opens the file and returns its size in bytes.
int64_t TokenFile::open() {
  std::error_code error;
  const bool is_file = std::filesystem::is_regular_file(path_, error);
  if (error) throw Error(error.message() + ".");
  if (!is_file) throw Error("it is a folder, a pipe or a device, and every rank needs a file. Join the data into one.");
  file_.open(path_, std::ios::binary);
  if (!file_) throw Error(std::generic_category().message(errno) + ".");
  const auto file_size = static_cast<int64_t>(std::filesystem::file_size(path_));
  if (file_size == 0) throw Error("it is empty.");
  return file_size;
}

void TokenFile::read(int64_t first, std::span<int64_t> ids) {
  ABSL_CHECK(first >= 0 && first + std::ssize(ids) <= size());
  std::string bytes(ids.size() * array_.width, '\0');
  file_.seekg(array_.offset + first * array_.width);
  if (!file_.read(bytes.data(), std::ssize(bytes))) refuse("it shrank or became unreadable while in use.");
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    ids[i] = decode(&bytes[i * array_.width], array_);
    if (ids[i] >= 0 && ids[i] < vocabulary_) continue;
    const std::string id = array_.is_signed ? absl::StrCat(ids[i]) : absl::StrCat(static_cast<uint64_t>(ids[i]));
    refuse(absl::StrCat("token ", first + i, " has id ", id, ", but the model knows ids 0 to ", vocabulary_ - 1, ". ",
                        ids[i] < 0 ? "Remove padding and masked ids." : "Choose a --model with a larger vocabulary."));
  }
}

void TokenFile::check_ids() {
  if (!array_.is_signed && array_.width <= 2 && vocabulary_ >= 1 << (8 * array_.width)) return;  // Every value fits.
  std::vector<int64_t> ids(1 << 16);
  for (int64_t first = 0; first < size(); first += std::ssize(ids)) {
    read(first, std::span(ids).first(std::min(std::ssize(ids), size() - first)));
  }
}

void TokenFile::refuse(std::string_view reason) const {
  throw Error(absl::StrCat("cannot train on ", path_.string(), ": ", reason));
}

}  // namespace pipewright::cli
