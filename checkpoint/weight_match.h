// This file matches the names in a file of weights with those of a module.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "checkpoint/safetensors.h"
#include "pipewright/checkpoint.h"
#include "tensors/model_tensors.h"

namespace pipewright {

struct WeightMatch {
  std::vector<std::optional<FileTensor>> parameters;
  std::vector<std::optional<FileTensor>> buffers;
  LoadReport report;
};

// A tied tensor needs only one of its names. This throws an Error, which starts with `where`, for quantised weights,
// for a shape or a kind of dtype that does not fit, and under `strict` for a missing or an unexpected name. Tensors
// that are `excused` are not missed.
WeightMatch match_weights(const ModelTensors& model, const FileTensors& tensors, const LoadOptions& options,
                          std::string_view where, const std::set<std::string>& excused);

}  // namespace pipewright
