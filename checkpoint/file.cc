#include "checkpoint/file.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "pipewright/error.h"

namespace pipewright {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot_read(const fs::path& path, std::string_view reason) {
  throw Error(absl::StrCat("cannot read ", path.string(), ": ", reason, "."));
}

[[noreturn]] void cannot_write(const fs::path& path) {
  const bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
  throw Error(absl::StrCat("cannot write ", path.string(), ": ", std::generic_category().message(errno),
                           full ? ". Make room, or use another disk." : ". Use a folder that exists and is writable."));
}

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(fs::path path, bool follow_link)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | (follow_link ? 0 : O_NOFOLLOW))) {
  if (descriptor_ < 0) cannot_read(path_, errno == ELOOP ? "it is a link" : std::generic_category().message(errno));
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    cannot_read(path_, "it is not a plain file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(int64_t offset, void* to, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count == 0) cannot_read(path_, "it is cut off");
    if (count < 0 && errno != EINTR) cannot_read(path_, std::generic_category().message(errno));
    done += std::max<ssize_t>(count, 0);
  }
}

std::string InputFile::read_all(int64_t most_bytes) const {
  if (size_ > most_bytes)
    cannot_read(path_, absl::StrCat("it has over ", most_bytes >> 20, " MiB, which no file of its kind has"));
  std::string bytes(size_, '\0');
  read(0, bytes.data(), size_);
  return bytes;
}

uint32_t InputFile::checksum() const {
  std::string block(1 << 20, '\0');
  absl::crc32c_t sum{0};
  for (int64_t offset = 0; offset < size_; offset += std::ssize(block)) {
    block.resize(std::min(std::ssize(block), size_ - offset));
    read(offset, block.data(), std::ssize(block));
    sum = absl::ExtendCrc32c(sum, block);
  }
  return static_cast<uint32_t>(sum);
}

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)), draft_(absl::StrCat(path_.string(), ".", getpid(), ".tmp")) {
  if (std::error_code error; fs::exists(path_, error) && !fs::is_regular_file(path_, error)) {
    throw Error(absl::StrCat("cannot write ", path_.string(), ": it is a folder or a device. Name a file."));
  }
  descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (descriptor_ < 0) cannot_write(path_);
}

OutputFile::~OutputFile() {
  close(descriptor_);
  unlink(draft_.c_str());
}

void OutputFile::append(std::string_view bytes) {
  size_ += std::ssize(bytes);
  checksum_ = absl::ExtendCrc32c(checksum_, bytes);
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) cannot_write(path_);
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

void OutputFile::finish() {
  if (fsync(descriptor_) != 0) cannot_write(path_);
  rename_durably(draft_, path_);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) cannot_write(to);
  flush_folder(fs::absolute(to).parent_path());
}

void flush_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) cannot_write(folder);
  const absl::Cleanup release = [&] { close(descriptor); };
  // Some network file systems have no such call, and need none.
  if (fsync(descriptor) != 0 && errno != EINVAL) cannot_write(folder);
}

}  // namespace pipewright
