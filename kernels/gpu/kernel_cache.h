// Compiled kernels are kept on disk, where all ranks and later jobs find them.
#pragma once

#include <absl/functional/function_ref.h>

#include <filesystem>
#include <string>

namespace pipewright::kernels::gpu {

// Returns $XDG_CACHE_HOME/pipewright/kernels, or else that folder in ~/.cache. It is empty if neither is set.
std::filesystem::path kernel_cache_folder();

// Returns what `compile` gave for this key, now or earlier. A file that is damaged is written anew, and a folder that
// cannot be written only costs time.
std::string cached(const std::filesystem::path& folder, const std::string& key,
                   absl::FunctionRef<std::string()> compile);

}  // namespace pipewright::kernels::gpu
