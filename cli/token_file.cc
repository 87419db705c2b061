#include "cli/token_file.h"

#include <absl/log/absl_check.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>
#include <vector>

#include "pipewright/error.h"

namespace pipewright::cli {
namespace {

// Zip (which .npz and .pt are), gzip, xz, Zstandard and Parquet.
constexpr std::string_view kPackedMagics[] = {"PK\x03\x04", "\x1F\x8B\x08", "\xFD\x37zXZ", "\x28\xB5\x2F\xFD",
                                              "PAR1\x15"};

// Whether every second uint16 is zero, as when small ids were written with 32 or 64 bits.
bool looks_wider(std::string_view head) {
  constexpr size_t kEnoughToTell = 256;
  for (size_t i = 2; i + 1 < head.size(); i += 4) {
    if (head[i] != 0 || head[i + 1] != 0) return false;
  }
  return head.size() >= kEnoughToTell && head.find_first_not_of('\0') != head.npos;
}

IntegerArray uint16_array(std::string_view head, int64_t file_size) {
  constexpr std::string_view kRemedy =
      " Write it with astype(\"uint16\").tofile(), or use .npy, which records the type.";
  if (file_size % 2 != 0) throw Error(absl::StrCat("a .bin file holds uint16 ids, but its size is odd.", kRemedy));
  if (looks_wider(head)) throw Error(absl::StrCat("a .bin file holds uint16 ids, but these look wider.", kRemedy));
  return {.count = file_size / 2, .width = 2};
}

int64_t decode(const char* bytes, const IntegerArray& array) {
  uint64_t bits = 0;
  for (int i = 0; i < array.width; ++i) {
    bits = bits << 8 | static_cast<uint8_t>(bytes[array.is_big_endian ? i : array.width - 1 - i]);
  }
  const int unused = array.is_signed ? 64 - 8 * array.width : 0;
  return static_cast<int64_t>(bits << unused) >> unused;
}

}  // namespace

TokenFile::TokenFile(std::filesystem::path path, int64_t vocabulary, int64_t sequence_length)
    : path_(std::move(path)), vocabulary_(vocabulary) {
  try {
    array_ = find_array();
  } catch (const Error& error) {
    refuse(error.what());
  }
  if (size() <= sequence_length) {
    refuse(absl::StrCat("it has ", size(), " tokens, but a sequence and the token after it take ", sequence_length + 1,
                        ". Give more data, or lower --sequence-length."));
  }
}

IntegerArray TokenFile::find_array() {
  std::error_code error;
  const bool is_file = std::filesystem::is_regular_file(path_, error);
  if (error) throw Error(error.message() + ".");
  if (!is_file) throw Error("it is a folder, a pipe or a device, and every rank needs a file. Join the data into one.");
  file_.open(path_, std::ios::binary);
  if (!file_) throw Error(std::generic_category().message(errno) + ".");
  const auto file_size = static_cast<int64_t>(std::filesystem::file_size(path_));
  if (file_size == 0) throw Error("it is empty.");

  std::string head(std::min<int64_t>(file_size, 1 << 16), '\0');
  file_.read(head.data(), std::ssize(head));
  const std::string extension = absl::AsciiStrToLower(path_.extension().string());
  if (head.starts_with(kNpyMagic)) return read_npy_header(file_, file_size);
  if (std::ranges::any_of(kPackedMagics, [&](std::string_view magic) { return head.starts_with(magic); })) {
    throw Error("it is compressed or an archive. Unpack it into text, or save its ids with numpy.save.");
  }
  if (extension == ".npy") throw Error("it does not start as a .npy file does. Write it with numpy.save.");
  if (extension == ".bin") return uint16_array(head, file_size);
  return {.count = file_size};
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
