// Parts says which part of each parameter this rank holds, given that its partition holds the parameter at all.
//
// A parameter may be cut twice. Tensor-parallel ranks *split* it as the plan says, and compute with their parts.
// Replicas then *shard* that part along its first axis, if it is a matrix, and gather it for each use. The parameter's
// tensor, its gradient and its optimizer state all have the sizes of what is left.
#pragma once

#include <span>
#include <vector>

#include "engine/device/mesh.h"
#include "proto/plan.pb.h"
#include "tensors/model_tensors.h"
#include "tensors/split.h"

namespace pipewright {

class Parts {
 public:
  // Before there is a plan, every parameter is whole.
  Parts(const Mesh& mesh, size_t parameters) : mesh_(&mesh), splits_(parameters), shards_(parameters) {}
  // Throws an Error if a split does not fit its parameter.
  Parts(const Mesh& mesh, const ModelTensors& model, const proto::Plan& plan);

  static bool can_shard(const TensorType& type) { return type.sizes.size() >= 2 && type.numel() > 1; }

  std::span<const std::optional<Split>> splits() const { return splits_; }
  const std::optional<Split>& split_of(int parameter) const { return splits_[parameter]; }
  const std::optional<Split>& shard_of(int parameter) const { return shards_[parameter]; }
  bool is_cut(int parameter) const { return splits_[parameter] || shards_[parameter]; }
  // Returns into how many parts the parameter is cut.
  int count(int parameter) const;

  // Returns whether a rank there has the same part as this one, if its partition holds the parameter.
  bool has_same_part(int parameter, Place other) const;
  // Returns whether this is the first rank with its part, among those of its partition in Mesh::model_copy.
  bool is_first_with_part(int parameter) const;

  // These take a parameter that is cut, or a tensor like it. `join` is collective among the ranks that have its parts,
  // and gives a tensor on the rank's device.
  at::Tensor cut(int parameter, const at::Tensor& whole) const;
  at::Tensor join(int parameter, const at::Tensor& part) const;

 private:
  const Mesh* mesh_;
  std::vector<std::optional<Split>> splits_;
  std::vector<std::optional<Split>> shards_;
};

}  // namespace pipewright
