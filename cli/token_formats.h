// This file recognizes the kinds of file that hold token ids, and finds where each keeps them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <istream>
#include <string_view>

#include "cli/npy.h"

namespace pipewright::cli {

// The ids' type comes from the file's own header (.npy, llm.c), from a Megatron .idx beside it, or from `dtype`, which
// is a NumPy name or empty. With none of those, a .bin file holds uint16 and any other file is text. This throws an
// Error if the contents speak against that, and the Error does not name the file.
IntegerArray find_ids(const std::filesystem::path& path, std::istream& file, int64_t file_size, int64_t vocabulary,
                      std::string_view dtype);

}  // namespace pipewright::cli
