#include "engine/parameters/parts.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "engine/transport/split_collectives.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

bool fits(const Split& split, const TensorType& type) {
  if (split.axis < 0 || split.axis >= std::ssize(type.sizes)) return false;
  const int64_t size = type.sizes[split.axis];
  return std::ranges::all_of(split.segments, [&](int64_t segment) { return segment > 0 && segment <= size; }) &&
         split.size() == size;
}

}  // namespace

Parts::Parts(const Mesh& mesh, const ModelTensors& model, const proto::Plan& plan)
    : Parts(mesh, model.parameters().size()) {
  for (int index = 0; index < plan.parameters_size(); ++index) {
    TensorType type = model.whole_type(index);
    const bool is_sharded = mesh.layout().shards() > 1 && can_shard(type);
    if (const proto::Plan::Split& planned = plan.parameters(index).split(); plan.parameters(index).has_split()) {
      const Split split{planned.axis(), {planned.segments().begin(), planned.segments().end()}};
      if (!fits(split, type)) {
        throw Error(absl::StrCat("the plan's split of '", model.parameters()[index].name(), "' does not fit ",
                                 type.to_string(), ". Call prepare to plan afresh."));
      }
      splits_[index] = split;
      type = split.type_of(type, share_of(mesh.tensor_ranks()));
    }
    const auto* first = std::ranges::find_if(type.sizes, [](int64_t size) { return size > 1; });
    if (is_sharded && first != type.sizes.end())
      shards_[index] = {static_cast<int>(first - type.sizes.begin()), {*first}};
  }
}

int Parts::count(int parameter) const {
  return (splits_[parameter] ? mesh_->layout().tensor_ranks() : 1) *
         (shards_[parameter] ? mesh_->layout().shards() : 1);
}

bool Parts::has_same_part(int parameter, Place other) const {
  const int shards = mesh_->layout().shards();
  return (!splits_[parameter] || other.tensor_rank == mesh_->tensor_rank()) &&
         (!shards_[parameter] || other.replica % shards == mesh_->replica() % shards);
}

bool Parts::is_first_with_part(int parameter) const {
  return (splits_[parameter] || mesh_->tensor_rank() == 0) && (shards_[parameter] || mesh_->sharers().rank() == 0);
}

at::Tensor Parts::cut(int parameter, const at::Tensor& whole) const {
  at::Tensor part = whole.tensor_data().to_dense();
  if (const std::optional<Split>& split = splits_[parameter]) part = split->cut(part, share_of(mesh_->tensor_ranks()));
  if (const std::optional<Split>& shard = shards_[parameter]) part = shard->cut(part, share_of(mesh_->shards()));
  return part;
}

at::Tensor Parts::join(int parameter, const at::Tensor& part) const {
  at::Tensor whole = part.tensor_data().to(mesh_->device().get());
  if (const std::optional<Split>& shard = shards_[parameter]) whole = gather(mesh_->shards(), whole, *shard);
  if (const std::optional<Split>& split = splits_[parameter]) whole = gather(mesh_->tensor_ranks(), whole, *split);
  return whole;
}

}  // namespace pipewright
