// These functions give NCCL our defaults. They need no CUDA.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace pipewright {

// Returns the files from which NCCL takes the variables that the environment lacks.
std::vector<std::filesystem::path> nccl_conf_files();

// Puts our defaults in the environment, except those that it or one of the files sets. Call before NCCL's first use.
void set_nccl_defaults(const std::string& interface, const std::vector<std::filesystem::path>& conf_files);

}  // namespace pipewright
