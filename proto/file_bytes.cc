#include "proto/file_bytes.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <system_error>

#include "pipewright/error.h"

namespace pipewright::proto {
namespace {

namespace fs = std::filesystem;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

std::string read_file(const fs::path& file, size_t most_mib, std::string_view noun, std::string_view remedy) {
  const size_t most = most_mib << 20;
  std::ifstream stream(file, std::ios::binary);
  std::string bytes;
  for (std::string block(1 << 16, '\0'); stream && bytes.size() <= most;) {
    stream.read(block.data(), std::ssize(block));
    bytes.append(block, 0, stream.gcount());
  }
  if (!stream.is_open() || stream.bad())
    throw Error(absl::StrFormat("cannot read the %s %s: %s. %s", noun, file.string(), last_error(), remedy));
  if (bytes.size() > most)
    throw Error(absl::StrFormat("%s: over %d MiB is too large for a %s. %s", file.string(), most_mib, noun, remedy));
  return bytes;
}

void write_file(const fs::path& file, std::string_view contents) {
  std::error_code error;
  // A link, a pipe or a device such as /dev/stdout is written through, since renaming would replace it.
  const fs::file_status status = fs::symlink_status(file, error);
  const bool in_place = fs::exists(status) && !fs::is_regular_file(status);
  const fs::path draft = in_place ? file : fs::path(absl::StrCat(file.string(), ".", getpid(), ".tmp"));
  std::ofstream stream(draft, std::ios::binary);
  stream << contents;
  stream.close();
  if (stream && (in_place || std::rename(draft.c_str(), file.c_str()) == 0)) return;
  const std::string reason = last_error();
  if (!in_place) fs::remove(draft, error);
  throw Error(absl::StrFormat("cannot write %s: %s. Name a file in a folder that exists, is writable and has room.",
                              file.string(), reason));
}

}  // namespace pipewright::proto
