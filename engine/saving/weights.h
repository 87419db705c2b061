// These functions load and save a model's parameters and buffers as safetensors files.
#pragma once

#include "checkpoint/weight_match.h"
#include "engine/parameters/parameter_store.h"

namespace pipewright {

// These three are collective, and make their own agreement. `claim` may hold a failure already.
LoadReport load_weights(ParameterStore& store, Claim claim, const std::filesystem::path& path,
                        const LoadOptions& options);
void save_weights(ParameterStore& store, Claim claim, const std::filesystem::path& file);
NamedTensors gather_weights(ParameterStore& store, Claim claim, const std::vector<std::string>& names);

// Returns a meta tensor for each name of each tensor that is saved. Tied names share theirs.
NamedTensors weight_types(const ModelTensors& model);

// Reads what this rank has contents for. A deferred parameter stays so, with the file as its source.
void assign_weights(const ParameterStore& store, const WeightMatch& match);

}  // namespace pipewright
