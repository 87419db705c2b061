// A model's weights as Hugging Face publishes them, and how their names meet a module's.
#pragma once

#include <map>
#include <optional>

#include "engine/checkpoint/safetensors.h"
#include "pipewright/checkpoint.h"
#include "tracer/model_tensors.h"

namespace pipewright {

// A safetensors file; an index of shards; or a folder with model.safetensors, an index, or else one such file.
FileTensors open_weights(const std::filesystem::path& file_or_folder);

struct WeightMatch {
  std::vector<std::optional<FileTensor>> parameters;
  std::vector<std::optional<FileTensor>> buffers;
  LoadReport report;
};

// A tied tensor needs only one of its names. Throws an Error, which starts with `where`, for a shape or a kind of dtype
// that does not fit, and under `strict` for a missing or an unexpected name.
WeightMatch match_weights(const ModelTensors& model, const FileTensors& tensors, const LoadOptions& options,
                          std::string_view where);

}  // namespace pipewright
