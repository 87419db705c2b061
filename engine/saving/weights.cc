#include "engine/saving/weights.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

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

// A Converted is a tensor that the program makes from a file's; see LoadOptions::converted.
class Converted final : public Source {
 public:
  Converted(std::string name, std::function<at::Tensor()> make) : name_(std::move(name)), make_(std::move(make)) {}

  at::Tensor read(const TensorType& type) const override {
    const at::Tensor made = make_();
    if (!made.defined() || made.sizes() != at::IntArrayRef(type.sizes)) {
      throw Error(absl::StrCat("the conversion of '", name_, "' gave ",
                               made.defined() ? TensorType::of(made).to_string() : "nothing", ", but the module's is ",
                               type.to_string(), ". Build the module with the sizes of the one that was saved."));
    }
    return type.empty().copy_(made);
  }

 private:
  std::string name_;
  std::function<at::Tensor()> make_;
};

void assign_parameter(const ParameterStore& store, int index, std::shared_ptr<const Source> source,
                      const TensorType& read_as) {
  const at::Tensor& parameter = store.tensors()->parameters()[index].tensor;
  if (source_of(parameter) != nullptr) {
    restore_contents(parameter, without_contents(TensorType::of(parameter), deferred_storage(std::move(source))));
  } else if (!lacks_contents(parameter)) {
    const at::Tensor whole = source->read(read_as);
    parameter.copy_(store.parts().is_cut(index) ? store.parts().cut(index, whole) : whole);
  }
}

// A Listing says where a tensor is among the parameters, or else among the buffers.
struct Listing {
  int index;
  bool is_parameter;
};

Listing find_tensor(const ModelTensors& model, const std::string& name) {
  for (const auto* entries : {&model.parameters(), &model.buffers()}) {
    for (int index = 0; index < std::ssize(*entries); ++index) {
      if (std::ranges::count((*entries)[index].names, name) > 0) return {index, entries == &model.parameters()};
    }
  }
  throw Error(absl::StrCat("the module has no parameter or buffer '", name, "'."));
}

void assign_converted(const ParameterStore& store, const LoadOptions& options) {
  const ModelTensors& model = *store.tensors();
  for (const auto& [name, make] : options.converted) {
    if (!make) continue;
    const auto source = std::make_shared<Converted>(name, make);
    if (const auto [index, is_parameter] = find_tensor(model, name); is_parameter) {
      assign_parameter(store, index, source, model.whole_type(index));
    } else {
      assign_buffer(model.buffers()[index].tensor, source->read(TensorType::of(model.buffers()[index].tensor)));
    }
  }
}

// Returns the whole parameter on rank 0, in the dtype that it came in, and nothing elsewhere. The call is collective.
at::Tensor bring_to_rank_0(const ParameterStore& store, int index) {
  const Mesh& mesh = store.mesh();
  const ModelTensors& model = *store.tensors();
  if (mesh.replica() >= mesh.layout().shards()) return {};
  at::Tensor tensor = model.parameters()[index].tensor;
  const int from = store.placement().holders(index).front();
  const bool is_in_first_pipeline = mesh.replica() == 0 && mesh.tensor_rank() == 0;
  if (from == mesh.partition() && store.parts().is_cut(index)) tensor = store.parts().join(index, tensor);
  if (from != 0 && from == mesh.partition() && is_in_first_pipeline) mesh.pipeline().send(for_sending(tensor), 0)();
  if (mesh.job().rank() != 0) return {};
  if (from != 0) mesh.pipeline().receive(tensor = model.whole_type(index).empty(), from)();
  return tensor;
}

}  // namespace

void assign_weights(const ParameterStore& store, const WeightMatch& match) {
  for (int index = 0; const std::optional<FileTensor>& stored : match.parameters) {
    if (stored) assign_parameter(store, index, std::make_shared<FileTensor>(*stored), stored->type());
    ++index;
  }
  for (size_t i = 0; const std::optional<FileTensor>& stored : match.buffers) {
    const at::Tensor& buffer = store.tensors()->buffers()[i++].tensor;
    if (stored) assign_buffer(buffer, stored->read(stored->type()));
  }
}

LoadReport load_weights(ParameterStore& store, Claim claim, const std::filesystem::path& path,
                        const LoadOptions& options) {
  WeightMatch match;
  claim.arguments_are = "weights in their files";
  agree_after(store.mesh().job(), claim, [&] {
    std::set<std::string> converted;
    for (const auto& [name, make] : options.converted) {
      find_tensor(*store.tensors(), name);
      converted.insert(name);
    }
    match = match_weights(*store.tensors(), open_weights(path), options, path.string(), converted);
    claim.arguments = Digest().add_all(match.report.missing).add_all(match.report.unexpected).value();
  });
  agree_after(store.mesh().job(), claim, [&] {
    assign_weights(store, match);
    assign_converted(store, options);
  });
  return match.report;
}

NamedTensors weight_types(const ModelTensors& model) {
  NamedTensors types;
  const auto add = [&](const ModelTensors::Entry& entry, const TensorType& type) {
    const at::Tensor meta = at::empty(type.sizes, at::dtype(type.dtype).device(at::kMeta));
    for (const std::string& name : entry.names) types[name] = meta;
  };
  for (int index = 0; const ModelTensors::Entry& parameter : model.parameters())
    add(parameter, model.given_type(index++));
  for (const ModelTensors::Entry& buffer : model.buffers()) {
    if (!model.is_transient(buffer)) add(buffer, TensorType::of(buffer.tensor));
  }
  return types;
}

NamedTensors gather_weights(ParameterStore& store, Claim claim, const std::vector<std::string>& names) {
  const ModelTensors& model = *store.tensors();
  std::vector<Listing> places;
  claim.arguments = Digest().add_all(names).value();
  claim.arguments_are = "names";
  agree_after(store.mesh().job(), claim, [&] {
    for (const std::string& name : names) places.push_back(find_tensor(model, name));
  });
  NamedTensors weights;
  store.mesh().job().abort_on_error([&] {
    for (size_t i = 0; const auto [index, is_parameter] : places) {
      const std::string& name = names[i++];
      const at::Tensor tensor = is_parameter ? bring_to_rank_0(store, index) : model.buffers()[index].tensor;
      if (store.mesh().job().rank() != 0) continue;
      const at::ScalarType dtype = is_parameter ? model.given_type(index).dtype : tensor.scalar_type();
      weights[name] = contents_of(tensor).to(at::kCPU, dtype, /*non_blocking=*/false, /*copy=*/true);
    }
  });
  return weights;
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
    for (int index = 0; index < std::ssize(model.parameters()); ++index) {
      const at::Tensor tensor = bring_to_rank_0(store, index);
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
