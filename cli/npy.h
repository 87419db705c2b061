// This file reads the header of NumPy's .npy format, versions 1 to 3.
#pragma once

#include <cstdint>
#include <istream>
#include <string_view>

namespace pipewright::cli {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// An IntegerArray says where a file keeps its integers, and in what form.
struct IntegerArray {
  int64_t offset = 0;
  int64_t count = 0;
  int width = 1;  // Each integer takes this many bytes.
  bool is_signed = false;
  bool is_big_endian = false;
  bool is_text = false;  // A file counts as text if nothing says that its bytes are ids.
};

// Throws an Error unless the file holds exactly one array of integers. An array of several dimensions is taken row
// after row.
IntegerArray read_npy_header(std::istream& file, int64_t file_size);

}  // namespace pipewright::cli
