#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace pipewright::proto {

// Reads a whole file or pipe. The Error for one that is unreadable or too large calls it a `noun`, and ends with
// `remedy`.
std::string read_file(const std::filesystem::path& file, size_t most_mib, std::string_view noun,
                      std::string_view remedy);

// Replaces the file atomically, so that a reader never sees half of it.
void write_file(const std::filesystem::path& file, std::string_view contents);

}  // namespace pipewright::proto
