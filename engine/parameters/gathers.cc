#include "engine/parameters/gathers.h"

#include <ATen/ATen.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <nlohmann/json.hpp>
#include "engine/transport/collectives.h"
#include "pipewright/error.h"
#include "tensors/deferred.h"

namespace pipewright {
namespace {

// `pick` gives a parameter or its gradient, on a rank that holds it.
template <class Pick>
NamedTensors gather_parameters(const ParameterStore& store, Pick pick) {
  const std::vector<ModelTensors::Entry>& parameters = store.tensors()->parameters();
  const auto owner = [&](size_t index) { return store.placement().holders(static_cast<int>(index)).front(); };
  std::string mine(parameters.size(), 0);
  for (size_t i = 0; i < parameters.size(); ++i) {
    mine[i] = static_cast<char>(owner(i) == store.mesh().partition() && pick(parameters[i].tensor).defined());
  }
  const std::vector<std::string> present = all_gather(store.mesh().pipeline(), mine);

  NamedTensors result;
  std::vector<Shared> shared;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (present[owner(i)][i] == 0) continue;
    const auto& [tensor, names] = parameters[i];
    const auto index = static_cast<int>(i);
    const at::Tensor copy = store.tensors()->whole_type(index).empty();
    if (mine[i] != 0)
      copy.copy_(store.parts().is_cut(index) ? store.parts().join(index, pick(tensor)) : contents_of(pick(tensor)));
    shared.push_back({copy, owner(i)});
    for (const std::string& name : names) result[name] = copy;
  }
  broadcast_all(store.mesh().pipeline(), shared);
  return result;
}

// These two convert a dtype and sizes to text and back. The text is empty for an undefined tensor.
std::string encode_type(const at::Tensor& tensor) {
  return tensor.defined()
             ? absl::StrCat(static_cast<int>(tensor.scalar_type()), " ", absl::StrJoin(tensor.sizes(), " "))
             : "";
}

TensorType decode_type(std::string_view text) {
  TensorType type;
  for (const std::string_view word : absl::StrSplit(text, ' '))
    ABSL_CHECK(absl::SimpleAtoi(word, &type.sizes.emplace_back()));
  type.dtype = static_cast<at::ScalarType>(type.sizes.front());
  type.sizes.erase(type.sizes.begin());
  return type;
}

}  // namespace

NamedTensors gather_state(ParameterStore& store) {
  store.align_buffers();
  NamedTensors state = gather_parameters(store, [](const at::Tensor& parameter) { return parameter; });
  for (const auto& [tensor, names] : store.tensors()->buffers()) {
    const at::Tensor copy = tensor.clone();
    for (const std::string& name : names) state[name] = copy;
  }
  return state;
}

NamedTensors gather_gradients(const ParameterStore& store) {
  return gather_parameters(store, [](const at::Tensor& parameter) { return parameter.grad(); });
}

NamedParts gather_outputs(Group& replicas, const NamedParts& own) {
  std::map<std::string, std::vector<std::string>> types;
  for (const auto& [name, parts] : own) std::ranges::transform(parts, std::back_inserter(types[name]), encode_type);
  const std::vector<uint8_t> encoded = nlohmann::json::to_cbor(types);

  NamedParts all;
  std::vector<Shared> shared;
  for (int replica = 0; const std::string& text : all_gather(replicas, std::string(encoded.begin(), encoded.end()))) {
    for (const auto& [name, listed] : nlohmann::json::from_cbor(text).get<decltype(types)>()) {
      for (size_t i = 0; i < listed.size(); ++i) {
        const TensorType type = decode_type(listed[i]);
        shared.push_back({replica == replicas.rank() ? own.at(name)[i] : at::empty(type.sizes, type.dtype), replica});
        all[name].push_back(shared.back().tensor);
      }
    }
    ++replica;
  }
  broadcast_all(replicas, shared);
  return all;
}

at::Tensor gather_replicas(const Mesh& mesh, const at::Tensor& rows) {
  Job& job = mesh.job();
  Claim claim = mesh.claim(Call::kGatherReplicas);
  at::Tensor mine;
  agree_after(job, claim, [&] {
    if (!rows.defined()) return;
    if (rows.dim() == 0)
      throw Error("gather_replicas joins along axis 0, and was given a tensor that has none. Use unsqueeze(0).");
    mine = rows.to_dense().to(at::kCPU).clone(at::MemoryFormat::Contiguous);
  });

  // Every rank sees every type, so that all throw or none does.
  const std::vector<std::string> types = job.abort_on_error([&] { return all_gather(job.world(), encode_type(mine)); });
  std::optional<std::pair<size_t, TensorType>> first;
  for (size_t rank = 0; rank < types.size(); ++rank) {
    if (types[rank].empty()) continue;
    const TensorType type = decode_type(types[rank]);
    if (!first) first = {rank, type};
    if (type.dtype == first->second.dtype &&
        at::IntArrayRef(type.sizes).slice(1) == at::IntArrayRef(first->second.sizes).slice(1))
      continue;
    throw Error(absl::StrCat("gather_replicas was given ", type.to_string(), " on rank ", rank, " and ",
                             first->second.to_string(), " on rank ", first->first,
                             ". Only axis 0 may differ: pad the others."));
  }

  if (mesh.hides_replicas()) return mine;

  std::vector<at::Tensor> parts;
  std::vector<Shared> shared;
  for (int replica = 0; replica < mesh.layout().replicas(); ++replica) {
    const std::string& text = types[mesh.layout().rank_of({mesh.partition(), replica, mesh.tensor_rank()})];
    if (text.empty()) continue;
    const TensorType type = decode_type(text);
    parts.push_back(replica == mesh.replica() ? mine : at::empty(type.sizes, type.dtype));
    shared.push_back({parts.back(), replica});
  }
  job.abort_on_error([&] { broadcast_all(mesh.replicas(), shared); });
  return parts.empty() ? at::Tensor() : at::cat(parts);
}

}  // namespace pipewright
