#include "cli/token_formats.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <optional>
#include <string>

#include "pipewright/error.h"

namespace pipewright::cli {
namespace {

namespace fs = std::filesystem;

// These bytes start files of Zip (which .npz and .pt are), gzip, xz, Zstandard, Parquet and Arrow.
constexpr std::string_view kPackedMagics[] = {"PK\x03\x04",       "\x1F\x8B\x08", "\xFD\x37zXZ",
                                              "\x28\xB5\x2F\xFD", "PAR1\x15",     {"ARROW1\0", 7}};
constexpr std::string_view kMegatronMagic("MMIDIDX\0\0", 9);
// With fewer bytes than this, a file's contents say little about their type.
constexpr size_t kEnoughToTell = 256;

std::string name_of(const IntegerArray& array) {
  return absl::StrCat(array.is_signed ? "int" : "uint", 8 * array.width);
}

IntegerArray type_named(std::string_view dtype) {
  for (const int width : {1, 2, 4, 8}) {
    for (const bool is_signed : {false, true}) {
      if (const IntegerArray type{.width = width, .is_signed = is_signed}; name_of(type) == dtype) return type;
    }
  }
  throw Error("--dtype must be one of uint8, uint16, uint32, uint64, int8, int16, int32 and int64.");
}

std::string read_at(std::istream& file, int64_t offset, size_t most) {
  std::string bytes(most, '\0');
  file.seekg(offset);
  file.read(bytes.data(), std::ssize(bytes));
  bytes.resize(file.gcount());
  file.clear();
  return bytes;
}

// Bytes past the end count as zeros.
template <class Integer>
Integer integer_at(std::string_view bytes, size_t offset) {
  Integer value = 0;
  if (offset < bytes.size()) std::memcpy(&value, &bytes[offset], std::min(sizeof value, bytes.size() - offset));
  return value;
}

IntegerArray fill_file(IntegerArray array, int64_t file_size) {
  if (file_size % array.width != 0) {
    throw Error(absl::StrCat("its ids are to be ", name_of(array), ", but its size is ",
                             array.width == 2 ? "odd" : absl::StrCat("no multiple of ", array.width),
                             ". It was cut short, or has ids of another --dtype."));
  }
  array.count = file_size / array.width;
  return array;
}

// A shard of llm.c starts with 256 int32: a date that tells the kind of file, a version, and the count of ids.
std::optional<IntegerArray> read_llmc_header(std::string_view head, int64_t file_size) {
  const std::pair kind(integer_at<int32_t>(head, 0), integer_at<int32_t>(head, 4));
  if (kind.first != 20240520 && kind.first != 20240801) {
    if (kind.first / 10000 != 2024 || kind.second < 1 || kind.second > 99) return std::nullopt;
    throw Error("it is a model, a tokenizer or an evaluation set of llm.c, and not a shard of tokens.");
  }
  if (kind != std::pair(20240520, 1) && kind != std::pair(20240801, 7))
    throw Error(absl::StrCat("it is an llm.c shard of the unknown version ", kind.second, ". Save its ids as .npy."));
  const IntegerArray array{
      .offset = 256 * sizeof(int32_t), .count = integer_at<int32_t>(head, 8), .width = kind.second == 1 ? 2 : 4};
  if (file_size != array.offset + array.count * array.width) {
    throw Error(absl::StrCat("its llm.c header promises ", array.count, " ids in ",
                             array.offset + array.count * array.width, " bytes, but it has ", file_size,
                             ". Copy or write it again."));
  }
  return array;
}

// After its magic, the index has a version (8 bytes), a code for the type (1), the counts of sequences and documents (8
// each), each sequence's length as int32, and each one's offset in the .bin file as int64.
std::optional<IntegerArray> read_megatron_index(const fs::path& bin, int64_t file_size, bool checks_size) {
  constexpr int64_t kHeaderBytes = 34;
  constexpr std::array kTypes{"", "uint8", "int8", "int16", "int32", "int64", "", "", "uint16"};
  const fs::path path = fs::path(bin).replace_extension(".idx");
  if (std::error_code error; !fs::is_regular_file(path, error)) return std::nullopt;
  std::ifstream index(path, std::ios::binary);
  const std::string header = read_at(index, 0, kHeaderBytes);
  if (!header.starts_with(kMegatronMagic)) return std::nullopt;

  const auto code = integer_at<uint8_t>(header, 17);
  if (integer_at<int64_t>(header, 9) != 1 || code >= kTypes.size() || *kTypes[code] == '\0')
    throw Error(
        absl::StrCat("its index, ", path.string(), ", is damaged or is not one of integers. Write both again."));
  const IntegerArray array = type_named(kTypes[code]);
  const int64_t sequences = integer_at<uint32_t>(header, 18);
  const auto last_length = integer_at<uint32_t>(read_at(index, kHeaderBytes + 4 * (sequences - 1), 4), 0);
  const auto last_offset = integer_at<uint64_t>(read_at(index, kHeaderBytes + 12 * sequences - 8, 8), 0);
  if (const uint64_t end = last_offset + uint64_t{last_length} * array.width;
      checks_size && std::cmp_not_equal(end, file_size)) {
    throw Error(absl::StrCat("its index, ", path.string(), ", describes ", end, " bytes, but it has ", file_size,
                             ". One of them is cut short, or they do not belong together."));
  }
  return fill_file(array, file_size);
}

// An id of 32 or 64 bits reads as a large uint16 and a tiny one in turn, since no vocabulary comes near 2^32.
bool looks_wider(std::string_view head, int64_t vocabulary) {
  std::array<int64_t, 2> largest{};
  int64_t largest_as_wide = 0;
  for (size_t i = 0; i + 4 <= head.size(); i += 4) {
    for (const int half : {0, 1})
      largest[half] = std::max<int64_t>(largest[half], integer_at<uint16_t>(head, i + 2 * half));
    largest_as_wide = std::max<int64_t>(largest_as_wide, integer_at<uint32_t>(head, i));
  }
  if (vocabulary > 1 << 16 && head.size() % 4 == 0 && largest_as_wide < vocabulary) return true;
  return head.size() >= kEnoughToTell && largest[1] < 16 && 16 * largest[1] < largest[0];
}

bool looks_like_text(std::string_view head) {
  return head.size() >= kEnoughToTell &&
         std::ranges::all_of(head, [](char byte) { return absl::ascii_isprint(byte) || absl::ascii_isspace(byte); });
}

IntegerArray assume_uint16(std::string_view head, int64_t file_size, int64_t vocabulary) {
  const IntegerArray array = fill_file({.width = 2}, file_size);
  if (looks_wider(head, vocabulary)) {
    throw Error(
        "a .bin file does not say the type of its ids, and these look wider than the usual uint16. Name the type that "
        "they were written with, as in --dtype int32, or put their Megatron .idx file beside them.");
  }
  if (looks_like_text(head)) throw Error("a .bin file holds token ids, but this one holds text. Name it .txt.");
  return array;
}

IntegerArray assume_text(std::string_view head, int64_t file_size) {
  if (head.size() >= kEnoughToTell && std::ranges::count(head, '\0') > std::ssize(head) / 32) {
    throw Error(
        "it is not UTF-8 text, since many of its bytes are zero. If it is UTF-16, save it as UTF-8. If it holds token "
        "ids, name their type with --dtype.");
  }
  return {.count = file_size, .is_text = true};
}

}  // namespace

IntegerArray find_ids(const fs::path& path, std::istream& file, int64_t file_size, int64_t vocabulary,
                      std::string_view dtype) {
  const std::optional<IntegerArray> given = dtype.empty() ? std::nullopt : std::optional(type_named(dtype));
  const std::string head = read_at(file, 0, 1 << 16);
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  if (std::ranges::any_of(kPackedMagics, [&](std::string_view magic) { return head.starts_with(magic); }))
    throw Error("it is compressed or an archive. Unpack it into text, or save its ids with numpy.save.");
  if (head.starts_with(kMegatronMagic)) throw Error("it is a Megatron index. Name the .bin file beside it.");
  if (head.starts_with("version https://git-lfs")) throw Error("it is a Git LFS pointer. Run `git lfs pull`.");

  std::optional<IntegerArray> declared =
      head.starts_with(kNpyMagic) ? read_npy_header(file, file_size) : read_llmc_header(head, file_size);
  if (!declared && extension == ".npy") throw Error("it does not start as a .npy file does. Write it with numpy.save.");
  // An index from before Megatron counted documents has a shorter header, so with --dtype only its type is compared.
  if (!declared && extension == ".bin") declared = read_megatron_index(path, file_size, !given);
  if (declared && given && declared->width != given->width)
    throw Error(absl::StrCat("its ids are ", name_of(*declared), ", but --dtype is ", dtype, ". Leave --dtype out."));
  if (declared) return *declared;
  if (given) return fill_file(*given, file_size);
  return extension == ".bin" ? assume_uint16(head, file_size, vocabulary) : assume_text(head, file_size);
}

}  // namespace pipewright::cli
