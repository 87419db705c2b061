#include "engine/saving/weights.h"

#include <ATen/ATen.h>

#include "checkpoint/weight_files.h"
#include "engine/transport/collectives.h"
#include "tensors/contents.h"

namespace pipewright {
namespace {

void assign_buffer(const at::Tensor& buffer, const at::Tensor& contents) {
  if (buffer.layout() != at::kStrided) return buffer.set_data(contents.to(buffer.dtype()).to_sparse(buffer.layout()));
  const at::Tensor target = without_repeats(buffer);
  target.copy_(contents.as_strided(target.sizes(), contents.strides()));
}

}  // namespace

void assign_weights(const ParameterStore& store, const WeightMatch& match) {
  const ModelTensors& model = *store.tensors();
  for (int index = 0; index < std::ssize(match.parameters); ++index) {
    const std::optional<FileTensor>& stored = match.parameters[index];
    const at::Tensor& parameter = model.parameters()[index].tensor;
    if (!stored) continue;
    if (source_of(parameter) != nullptr) {
      restore_contents(parameter, without_contents(TensorType::of(parameter),
                                                   deferred_storage(std::make_shared<FileTensor>(*stored))));
    } else if (!lacks_contents(parameter)) {
      const at::Tensor whole = stored->read(stored->type());
      parameter.copy_(store.parts().is_cut(index) ? store.parts().cut(index, whole) : whole);
    }
  }
  for (size_t i = 0; const std::optional<FileTensor>& stored : match.buffers) {
    const at::Tensor& buffer = model.buffers()[i++].tensor;
    if (stored) assign_buffer(buffer, stored->read(stored->type()));
  }
}

LoadReport load_weights(ParameterStore& store, Claim claim, const std::filesystem::path& path,
                        const LoadOptions& options) {
  WeightMatch match;
  claim.arguments_are = "weights in their files";
  agree_after(store.mesh().job(), claim, [&] {
    match = match_weights(*store.tensors(), open_weights(path), options, path.string());
    claim.arguments = Digest().add_all(match.report.missing).add_all(match.report.unexpected).value();
  });
  agree_after(store.mesh().job(), claim, [&] { assign_weights(store, match); });
  return match.report;
}

// Rank 0 writes, and has one parameter of another rank at a time. If it fails, it still takes the rest.
void save_weights(ParameterStore& store, Claim claim, const std::filesystem::path& file) {
  const ModelTensors& model = *store.tensors();
  std::optional<SafetensorsWriter> writer;
  agree_after(store.mesh().job(), claim, [&] {
    std::vector<NamedType> types;
    for (int index = 0; const ModelTensors::Entry& parameter : model.parameters())
      types.push_back({parameter.name(), model.given_type(index++)});
    for (const ModelTensors::Entry& buffer : model.buffers()) {
      if (!model.is_transient(buffer)) types.push_back({buffer.name(), TensorType::of(buffer.tensor)});
    }
    if (store.mesh().job().rank() == 0) writer.emplace(file, types);
  });
  store.mesh().job().abort_on_error([&] {
    const Mesh& mesh = store.mesh();
    const bool is_in_first_pipeline = mesh.replica() == 0 && mesh.tensor_rank() == 0;
    for (int index = 0; mesh.replica() < mesh.layout().shards() && index < std::ssize(model.parameters()); ++index) {
      at::Tensor tensor = model.parameters()[index].tensor;
      const int from = store.placement().holders(index).front();
      if (from == mesh.partition() && store.parts().is_cut(index)) tensor = store.parts().join(index, tensor);
      if (from != 0 && from == mesh.partition() && is_in_first_pipeline) mesh.pipeline().send(for_sending(tensor), 0)();
      if (from != 0 && writer) mesh.pipeline().receive(tensor = model.whole_type(index).empty(), from)();
      if (writer) claim.attempt([&] { writer->append(contents_of(tensor).to(model.given_type(index).dtype)); });
    }
  });
  agree_after(store.mesh().job(), claim, [&] {
    if (!writer) return;
    for (const ModelTensors::Entry& buffer : model.buffers()) {
      if (!model.is_transient(buffer)) writer->append(buffer.tensor);
    }
    writer->finish();
  });
}

}  // namespace pipewright
