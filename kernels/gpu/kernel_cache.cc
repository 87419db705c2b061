#include "kernels/gpu/kernel_cache.h"

#include <absl/strings/str_cat.h>

#include <cstdlib>
#include <fstream>
#include <random>

#include "tensors/digest.h"

namespace pipewright::kernels::gpu {
namespace {

std::string digest_of(std::string_view bytes) {
  return absl::StrCat(absl::Hex(Digest().add(bytes).value(), absl::kZeroPad16));
}

}  // namespace

std::filesystem::path kernel_cache_folder() {
  for (const auto& [variable, below] : {std::pair("XDG_CACHE_HOME", ""), std::pair("HOME", ".cache")}) {
    if (const char* root = std::getenv(variable); root != nullptr && *root == '/')
      return std::filesystem::path(root) / below / "pipewright/kernels";
  }
  return {};
}

// A file holds the key, the binary, and the binary's digest.
std::string cached(const std::filesystem::path& folder, const std::string& key,
                   absl::FunctionRef<std::string()> compile) {
  if (folder.empty()) return compile();
  const std::string name = digest_of(key);
  std::error_code error;
  if (std::filesystem::is_regular_file(folder / name, error)) {
    std::ifstream file(folder / name, std::ios::binary);
    const std::string found(std::istreambuf_iterator<char>(file), {});
    if (found.size() >= key.size() + name.size() && found.starts_with(key)) {
      std::string binary = found.substr(key.size(), found.size() - key.size() - name.size());
      if (found.ends_with(digest_of(binary))) return binary;
    }
  }

  std::string binary = compile();
  std::filesystem::create_directories(folder, error);
  const std::filesystem::path partial = folder / absl::StrCat(name, ".", std::random_device()());
  std::ofstream(partial, std::ios::binary) << key << binary << digest_of(binary);
  std::filesystem::rename(partial, folder / name, error);
  if (error) std::filesystem::remove(partial, error);
  return binary;
}

}  // namespace pipewright::kernels::gpu
