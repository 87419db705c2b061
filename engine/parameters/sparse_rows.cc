#include "engine/parameters/sparse_rows.h"

#include <ATen/ATen.h>

#include "ir/operators.h"

namespace pipewright {

// The inputs of embedding and embedding_bag are (weight, indices, ...).
void add_sparse_rows(const Recording& recording, SparseRows& rows) {
  for (const Node& node : recording.graph.nodes) {
    if (!node.is("embedding") && !node.is("embedding_bag")) continue;
    const OperatorView op{recording.graph, node};
    const Value& weight = recording.graph.values[node.inputs[0]];
    if (!op.argument_named("sparse")->toBool() || !node.grad_mode || weight.source != Value::Source::kParameter)
      continue;
    absl::btree_set<int64_t>& own = rows[weight.index];
    const at::Tensor indices = recording.contents_of(node.inputs[1]);
    if (!indices.defined()) continue;
    const c10::IValue* padding = op.argument_named("padding_idx");
    const int64_t skipped = padding != nullptr && padding->isInt() ? padding->toInt() : -1;
    const at::Tensor listed = indices.masked_select(indices.ne(skipped)).to(at::kLong);
    own.insert(listed.data_ptr<int64_t>(), listed.data_ptr<int64_t>() + listed.numel());
  }
}

at::Tensor to_sparse_rows(const at::Tensor& gradient, const absl::btree_set<int64_t>& rows) {
  const at::Tensor listed = at::tensor(std::vector(rows.begin(), rows.end()), at::kLong).to(gradient.device());
  const at::Tensor indices = gradient.ne(0).any(1).index_fill_(0, listed, true).nonzero().t();
  return at::_sparse_coo_tensor_unsafe(indices, gradient.index_select(0, indices[0]), gradient.sizes(),
                                       gradient.options().layout(at::kSparse), /*is_coalesced=*/true);
}

}  // namespace pipewright
