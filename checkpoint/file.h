// These classes read checkpoint files at any offset, and write them so that they outlast a loss of power. Every failure
// is an Error that names the file.
#pragma once

#include <absl/crc/crc32c.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace pipewright {

// The file stays readable if it is deleted or replaced meanwhile.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path, bool follow_link = true);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  void read(int64_t offset, void* to, int64_t bytes) const;
  std::string read_all(int64_t most_bytes) const;
  uint32_t checksum() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  int64_t size_ = 0;
};

// The file takes its name, and replaces what had that name, only once it is whole and on the disk.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void append(std::string_view bytes);
  void finish();

  int64_t size() const { return size_; }
  uint32_t checksum() const { return static_cast<uint32_t>(checksum_); }

 private:
  std::filesystem::path path_;
  std::filesystem::path draft_;
  int descriptor_;
  int64_t size_ = 0;
  absl::crc32c_t checksum_{0};
};

// Renames a file or folder, and waits until the disk has the new name.
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);
void flush_folder(const std::filesystem::path& folder);

}  // namespace pipewright
