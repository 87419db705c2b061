#include "engine/saving/saved_optimizer.h"

#include <ATen/ATen.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

#include "engine/parameters/foreign_optimizer.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/parameters/relocation.h"
#include "engine/saving/optimizer_options.h"
#include "tensors/contents.h"

namespace pipewright {
namespace {

bool are_equal(const StateTree& a, const StateTree& b) {
  return a.json == b.json && std::ranges::equal(a.tensors, b.tensors, [](const auto& x, const auto& y) {
           return x.second.dtype() == y.second.dtype() && at::equal(x.second, y.second);
         });
}

}  // namespace

SavedOptimizer::SavedOptimizer(ParameterStore& store, const OpenCheckpoint& checkpoint,
                               torch::optim::Optimizer& optimizer, int number, bool same_placement)
    : store_(store),
      checkpoint_(checkpoint),
      optimizer_(optimizer),
      number_(number),
      saved_(checkpoint.manifest.optimizers(number)) {
  check_fits_layout(store, optimizer);
  check_same_optimizer(optimizer, saved_);
  find_states();
  if (ForeignOptimizer::of(optimizer) != nullptr) global_ = choose_global_state(same_placement);
}

const FileTensor& SavedOptimizer::stored(const std::string& key) const {
  const auto found = checkpoint_.tensors.find(key);
  if (found != checkpoint_.tensors.end()) return found->second;
  throw Error(absl::StrCat(checkpoint_.path.string(), " lacks the tensor '", key, "', which its manifest lists."));
}

void SavedOptimizer::find_states() {
  const auto options = options_by_parameter(*store_.tensors(), optimizer_);
  absl::flat_hash_map<std::string_view, int> indices;
  for (int index = 0; const ModelTensors::Entry& parameter : store_.tensors()->parameters()) {
    for (const std::string& name : parameter.names) indices[name] = index;
    ++index;
  }
  for (const proto::Checkpoint::Optimizer::State& listed : saved_.states()) {
    const auto found = indices.find(listed.parameter());
    if (found == indices.end()) {
      throw Error(absl::StrCat(checkpoint_.path.string(), " has optimizer state for '", listed.parameter(),
                               "' that fits no parameter of the module."));
    }
    const int index = found->second;
    if (options[index] == nullptr) continue;
    if (group_of(optimizer_, options[index]) != listed.group()) {
      throw Error(absl::StrCat(checkpoint_.path.string(), " has '", listed.parameter(), "' in the optimizer's group ",
                               listed.group(),
                               ", but here it is in another. Make the same groups, in the same order."));
    }
    ParameterState& state = states_[index] = {{.json = listed.other_json()}, listed.kind(), listed.step()};
    for (const std::string& name : listed.tensors())
      state.tensors[name] = state_tensor(name, listed.parameter(), store_.tensors()->whole_type(index));
  }
}

at::Tensor SavedOptimizer::state_tensor(const std::string& name, const std::string& parameter_name,
                                        const TensorType& parameter) const {
  const FileTensor& file = stored(state_key(number_, name, parameter_name));
  TensorType type = file.type();
  if (!is_shardable(name) && type.numel() <= 1) return file.read(type);
  // State that had its parameter's dtype follows that parameter into another. Any other dtype was the optimizer's
  // choice.
  if (is_shardable(name) && type.dtype == stored(weight_key(parameter_name)).type().dtype) type.dtype = parameter.dtype;
  if (parameter.sizes == type.sizes) {
    type.strides = parameter.strides;
  } else if (is_shardable(name) && (store_.shards() || store_.mesh().layout().splits_parameters())) {
    throw Error(absl::StrCat(checkpoint_.path.string(), " has a ", name, " for '", parameter_name,
                             "' that is not of its shape, and so cannot be sharded. Turn shard_optimizer_state, "
                             "tensor parallelism and sharding off."));
  }
  return without_contents(type, deferred_storage(std::make_shared<FileTensor>(file)));
}

GlobalState SavedOptimizer::read_global_state(int partition) const {
  const auto read = [&](std::string_view part, const proto::Checkpoint::Optimizer::Tree& listed) {
    StateTree tree{.json = listed.json()};
    for (const std::string& name : listed.tensors()) {
      const FileTensor& file = stored(global_state_key(number_, part, name, partition));
      tree.tensors[name] = file.read(file.type());
    }
    return tree;
  };
  return {read("groups", saved_.partitions(partition).groups()), read("rest", saved_.partitions(partition).rest())};
}

GlobalState SavedOptimizer::choose_global_state(bool same_placement) const {
  if (saved_.partitions().empty()) return {.groups = {.json = saved_.options_json()}};
  if (same_placement && store_.mesh().partition() < saved_.partitions_size())
    return read_global_state(store_.mesh().partition());

  GlobalState first = read_global_state(0);
  bool groups_differ = false;
  for (int partition = 1; partition < saved_.partitions_size(); ++partition) {
    const GlobalState other = read_global_state(partition);
    groups_differ |= !are_equal(first.groups, other.groups);
    if (are_equal(first.rest, other.rest)) continue;
    throw Error(absl::StrCat(
        "the state_dict() of ", saved_.kind(), " in ", checkpoint_.path.string(),
        " has entries beside `state` and `param_groups` that differ between partitions, and nothing says which "
        "parameters they belong to. Resume with the config and the number of ranks that saved it, or pass no optimizer "
        "to take the weights alone."));
  }
  if (groups_differ) {
    store_.mesh().warn_once("groups",
                            absl::StrCat("the param_groups of ", saved_.kind(), " in ", checkpoint_.path.string(),
                                         " differ between partitions, since each gathered statistics over its own "
                                         "parameters. Under this layout, all go on from those of partition 0."));
  }
  return first;
}

void SavedOptimizer::restore() const {
  // Adagrad cannot make its state again, so it keeps what the checkpoint does not replace.
  ParameterStates states =
      absl::EndsWithIgnoreCase(saved_.kind(), "adagrad") ? read_states(optimizer_) : ParameterStates();
  for (const auto& [index, state] : states_) {
    if (store_.plan_is_final() && !store_.placement().holds(store_.mesh().partition(), index)) continue;
    for (const auto& [name, tensor] : state.tensors) store_.fill_with(index, tensor, is_shardable(name));
    states[store_.tensors()->parameters()[index].tensor.unsafeGetTensorImpl()] = state;
  }
  if (global_) return ForeignOptimizer::of(optimizer_)->load_state(states, *global_);
  restore_options(optimizer_, saved_);
  write_states(optimizer_, states);
}

}  // namespace pipewright
