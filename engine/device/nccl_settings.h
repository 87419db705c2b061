// These functions give NCCL our defaults, and estimate its memory. They need no CUDA.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "proto/config.pb.h"

namespace pipewright {

// Returns the files from which NCCL takes the variables that the environment lacks.
std::vector<std::filesystem::path> nccl_conf_files();

// Puts our defaults in the environment, except those that it or one of the files sets. Call before NCCL's first use.
void set_nccl_defaults(const std::string& interface, const std::vector<std::filesystem::path>& conf_files);

// This is an estimate, not a measurement. NCCL's buffers vary with its version, its channels and the links.
inline constexpr int64_t kCommunicatorBytes = int64_t{256} << 20;

// Returns how many communicators the busiest rank is expected to make. There is no plan yet, so this assumes that a
// rank exchanges activations with its two neighbours alone, and has tied parameters with one set of partitions.
int expected_communicators(const proto::Config& resolved, int ranks, bool several_machines);

}  // namespace pipewright
