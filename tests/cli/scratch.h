// Files for one test.
#pragma once

#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace pipewright::cli {

class Scratch {
 public:
  Scratch() { ABSL_CHECK(mkdtemp(folder_.data()) != nullptr); }
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(folder_); }

  std::string path(std::string_view name) const { return absl::StrCat(folder_, "/", name); }

  std::string write(std::string_view name, std::string_view bytes) const {
    std::ofstream(path(name), std::ios::binary) << bytes;
    return path(name);
  }

  std::string read(std::string_view name) const {
    std::ostringstream bytes;
    bytes << std::ifstream(path(name)).rdbuf();
    return bytes.str();
  }

 private:
  std::string folder_ = testing::TempDir() + "pipewright-XXXXXX";
};

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// A version 1 .npy file.
inline std::string npy(std::string_view type, std::string_view shape, std::string_view data, bool fortran = false) {
  std::string dict = absl::StrCat("{'descr': '", type, "', 'fortran_order': ", fortran ? "True" : "False",
                                  ", 'shape': ", shape, ", }");
  dict.resize(117, ' ');
  return absl::StrCat(std::string_view("\x93NUMPY\1\0\x76\0", 10), dict, "\n", data);
}

}  // namespace pipewright::cli
