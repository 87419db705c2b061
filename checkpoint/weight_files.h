// This file opens a model's weights as Hugging Face publishes them.
#pragma once

#include "checkpoint/safetensors.h"

namespace pipewright {

// Opens a safetensors file; an index of shards; or a folder with model.safetensors, an index, or else one such file.
FileTensors open_weights(const std::filesystem::path& file_or_folder);

}  // namespace pipewright
