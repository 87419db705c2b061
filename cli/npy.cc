#include "cli/npy.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include <bit>
#include <string>

#include "pipewright/error.h"

namespace pipewright::cli {
namespace {

[[noreturn]] void damaged() { throw Error("its .npy header is damaged or cut short. Write it again with numpy.save."); }

std::string read_bytes(std::istream& file, size_t count) {
  std::string bytes(count, '\0');
  if (!file.read(bytes.data(), static_cast<std::streamsize>(count))) damaged();
  return bytes;
}

// Returns the header, which is the text of a Python dict: {'descr': '<u2', 'fortran_order': False, 'shape': (1000,), }
std::string read_dict(std::istream& file) {
  constexpr size_t kLongest = 1 << 16;
  file.seekg(kNpyMagic.size());
  const char version = read_bytes(file, 2)[0];
  if (version < 1 || version > 3) damaged();
  size_t length = 0;
  for (int shift = 0; const unsigned char byte : read_bytes(file, version == 1 ? 2 : 4)) {
    length |= size_t{byte} << shift;
    shift += 8;
  }
  if (length > kLongest) damaged();
  return read_bytes(file, length);
}

// Returns the value of `key`, without the quotes or parentheses around it.
std::string_view entry(std::string_view dict, std::string_view key) {
  const size_t colon = dict.find(':', dict.find(key));
  if (colon == dict.npos) damaged();
  std::string_view rest = absl::StripLeadingAsciiWhitespace(dict.substr(colon + 1));
  if (rest.empty()) damaged();
  if (!absl::StrContains("'\"(", rest.front())) return rest.substr(0, rest.find_first_of(",} "));
  return rest.substr(1, rest.find_first_of("'\")", 1) - 1);
}

IntegerArray element_type(std::string_view type) {
  if (type.size() != 3 || !absl::StrContains("<>|=", type[0]) || !absl::StrContains("iu", type[1]) ||
      !absl::StrContains("1248", type[2])) {
    const char* kind = type.size() > 1 && type[1] == 'f' ? "floating-point numbers" : "values";
    throw Error(absl::StrCat("it holds ", kind, " of dtype \"", absl::CHexEscape(type),
                             "\", but token ids are integers. Save them with astype(\"int32\")."));
  }
  return {.width = type[2] - '0',
          .is_signed = type[1] == 'i',
          .is_big_endian = type[0] == '>' || (type[0] == '=' && std::endian::native == std::endian::big)};
}

}  // namespace

IntegerArray read_npy_header(std::istream& file, int64_t file_size) {
  const std::string dict = read_dict(file);
  IntegerArray array = element_type(entry(dict, "descr"));
  array.offset = file.tellg();

  int64_t bytes = array.width;
  int long_axes = 0;
  for (const std::string_view axis : absl::StrSplit(entry(dict, "shape"), absl::ByAnyChar(", L"), absl::SkipEmpty())) {
    int64_t length = 0;
    if (!absl::SimpleAtoi(axis, &length) || length < 0 || __builtin_mul_overflow(bytes, length, &bytes)) damaged();
    long_axes += length > 1;
  }
  array.count = bytes / array.width;

  if (long_axes > 1 && entry(dict, "fortran_order") != "False") {
    throw Error("its array is stored column by column. Save numpy.ascontiguousarray(ids) instead.");
  }
  if (const int64_t present = file_size - array.offset; present != bytes) {
    throw Error(absl::StrCat(
        "its header promises ", bytes, " bytes of ids, but ", present, " follow. ",
        present < bytes ? "It was cut short: copy or write it again." : "Join the ids into one array, and save that."));
  }
  return array;
}

}  // namespace pipewright::cli
