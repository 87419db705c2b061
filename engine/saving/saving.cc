#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "checkpoint/folder.h"
#include "engine/parameters/foreign_optimizer.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/parameters/relocation.h"
#include "engine/saving/checkpoint_writer.h"
#include "engine/saving/checkpoints.h"
#include "engine/saving/optimizer_options.h"
#include "engine/transport/collectives.h"
#include "launcher/background_task.h"
#include "proto/config.h"

namespace pipewright {
namespace {

namespace fs = std::filesystem;

// An item is a tensor that a rank of this partition writes.
struct Item {
  NamedType named;
  at::Tensor tensor;
  int writer;
  // If the tensor is not whole, it is a part of this parameter or of its state, and the partition's ranks join it.
  std::optional<int> part_of;
  bool is_state = false;
};

// Returns a writer for each parameter: of the ranks that hold it, the one that has least to write so far.
std::vector<int> choose_writers(const ParameterStore& store) {
  std::vector<int64_t> loads(store.mesh().job().size());
  std::vector<int> writers;
  for (int index = 0; index < std::ssize(store.tensors()->parameters()); ++index) {
    const std::vector<int> holders =
        store.mesh().layout().ranks_where([&](Place place) { return store.placement().holds(place.partition, index); });
    const int rank = std::ranges::min(holders, {}, [&](int r) { return loads[r]; });
    loads[writers.emplace_back(rank)] += store.tensors()->whole_type(index).bytes();
  }
  return writers;
}

bool is_in_partition(const Mesh& mesh, int rank) { return mesh.layout().place_of(rank).partition == mesh.partition(); }

void list_states(const ParameterStore& store, const torch::optim::Optimizer& optimizer, int number,
                 const ParameterStates& states, std::span<const int> writers, std::vector<Item>& items,
                 proto::Checkpoint::Optimizer& own) {
  const auto options = options_by_parameter(*store.tensors(), optimizer);
  for (int index = 0; index < std::ssize(writers); ++index) {
    const ModelTensors::Entry& parameter = store.tensors()->parameters()[index];
    const auto found = states.find(parameter.tensor.unsafeGetTensorImpl());
    if (found == states.end() || !is_in_partition(store.mesh(), writers[index])) continue;
    const ParameterState& state = found->second;
    proto::Checkpoint::Optimizer::State listed;
    listed.set_parameter(parameter.name());
    listed.set_group(group_of(optimizer, options[index]));
    listed.set_kind(state.kind);
    listed.set_step(state.step);
    listed.set_other_json(state.json);
    for (const auto& [name, tensor] : state.tensors) {
      listed.add_tensors(name);
      const bool is_part = store.cuts_state(index) && is_shardable(name);
      TensorType type = is_part ? store.tensors()->whole_type(index) : TensorType::of(tensor);
      type.dtype = tensor.scalar_type();
      items.push_back({{state_key(number, name, parameter.name()), type},
                       tensor,
                       writers[index],
                       is_part ? std::optional(index) : std::nullopt,
                       true});
    }
    if (writers[index] == store.mesh().job().rank()) *own.add_states() = std::move(listed);
  }
}

void list_global_state(const Mesh& mesh, const GlobalState& state, int number, std::vector<Item>& items,
                       proto::Checkpoint::Optimizer::Partition& own) {
  const auto add = [&](std::string_view part, const StateTree& tree, proto::Checkpoint::Optimizer::Tree& listed) {
    listed.set_json(tree.json);
    for (const auto& [name, tensor] : tree.tensors) {
      listed.add_tensors(name);
      items.push_back({{global_state_key(number, part, name, mesh.partition()), TensorType::of(tensor)},
                       tensor,
                       mesh.job().rank()});
    }
  };
  add("groups", state.groups, *own.mutable_groups());
  add("rest", state.rest, *own.mutable_rest());
}

// Lists the items, and describes in `own` what this rank writes of the optimizers.
std::vector<Item> list_items(const ParameterStore& store, const Optimizers& optimizers, bool with_frozen,
                             proto::Checkpoint& own) {
  std::vector<Item> items;
  const std::vector<int> writers = choose_writers(store);
  const int me = store.mesh().job().rank();
  for (int index = 0; index < std::ssize(writers); ++index) {
    const ModelTensors::Entry& parameter = store.tensors()->parameters()[index];
    if (!with_frozen && !parameter.tensor.requires_grad()) {
      if (me == 0) own.add_left_out(parameter.name());
      continue;
    }
    const bool is_part = store.parts().is_cut(index) && is_in_partition(store.mesh(), writers[index]);
    if (!is_part && writers[index] != me) continue;
    items.push_back({{weight_key(parameter.name()), store.tensors()->whole_type(index)},
                     parameter.tensor,
                     writers[index],
                     is_part ? std::optional(index) : std::nullopt});
  }
  for (const ModelTensors::Entry& buffer : store.tensors()->buffers()) {
    if (me == 0) items.push_back({{weight_key(buffer.name()), TensorType::of(buffer.tensor)}, buffer.tensor, 0});
  }
  for (int number = 0; number < std::ssize(optimizers); ++number) {
    proto::Checkpoint::Optimizer& listed = *own.add_optimizers() = describe_optimizer(optimizers[number]);
    const auto* foreign = ForeignOptimizer::of(optimizers[number]);
    const auto [states, global] =
        foreign != nullptr ? foreign->save_state() : std::pair(read_states(optimizers[number]), GlobalState());
    list_states(store, optimizers[number], number, states, writers, items, listed);
    if (foreign != nullptr && store.mesh().replica() == 0 && store.mesh().tensor_rank() == 0)
      list_global_state(store.mesh(), global, number, items, *listed.add_partitions());
  }
  return items;
}

std::vector<NamedType> own_types(const Mesh& mesh, std::span<const Item> items) {
  std::vector<NamedType> types;
  for (const Item& item : items) {
    if (item.writer == mesh.job().rank()) types.push_back(item.named);
  }
  return types;
}

// Gives `take` each tensor that this rank writes, whole and one at a time. A tensor may be deferred. The call is
// collective.
void for_own_tensors(const ParameterStore& store, std::span<const Item> items,
                     absl::FunctionRef<void(const at::Tensor&)> take) {
  for (const Item& item : items) {
    const at::Tensor whole = !item.part_of   ? item.tensor
                             : item.is_state ? store.whole_state(*item.part_of, contents_of(item.tensor))
                                             : store.parts().join(*item.part_of, item.tensor);
    if (item.writer == store.mesh().job().rank()) take(whole);
  }
}

void describe_rank(const Mesh& mesh, const Stepper& stepper, const CheckpointOptions& options, proto::Checkpoint& own) {
  if (mesh.tensor_rank() != 0 || mesh.replica() >= mesh.visible_replicas()) return;
  proto::Checkpoint::Rank& rank = *own.add_ranks();
  rank.set_replica(mesh.replica());
  rank.set_partition(mesh.partition());
  rank.set_runs(stepper.progress().runs);
  const at::Tensor generator = at::detail::getDefaultCPUGenerator().get_state();
  rank.set_generator(std::string(static_cast<const char*>(generator.const_data_ptr()), generator.nbytes()));
  if (mesh.partition() == 0) own.add_user_data(options.user_data);
}

// In every placement, the first ranks of the replicas come in the order of the replicas, and the ranks of replica 0 in
// the order of the partitions.
proto::Checkpoint merge(const ParameterStore& store, const Stepper& stepper, std::span<const std::string> pieces) {
  proto::Checkpoint manifest;
  for (const std::string& text : pieces) {
    proto::Checkpoint piece;
    ABSL_CHECK(piece.ParseFromString(text));
    for (int i = 0; i < manifest.optimizers_size(); ++i) {
      manifest.mutable_optimizers(i)->mutable_states()->MergeFrom(piece.optimizers(i).states());
      manifest.mutable_optimizers(i)->mutable_partitions()->MergeFrom(piece.optimizers(i).partitions());
    }
    if (manifest.optimizers_size() > 0) piece.clear_optimizers();
    manifest.MergeFrom(piece);
  }
  const Progress& progress = stepper.progress();
  manifest.set_format(manifest.left_out().empty() ? kWholeCheckpointFormat : kCheckpointFormat);
  manifest.set_seed(store.mesh().seed().value);
  manifest.set_train_steps(progress.train_steps);
  manifest.set_eval_steps(progress.eval_steps);
  if (progress.loss_scale) {
    manifest.mutable_loss_scale()->set_scale(progress.loss_scale->scale);
    manifest.mutable_loss_scale()->set_steps(progress.loss_scale->steps);
  }
  for (const ModelTensors::Entry& buffer : store.tensors()->buffers()) {
    if (store.tensors()->is_transient(buffer)) manifest.add_transient_buffers(buffer.name());
  }
  manifest.set_config(planning_settings(store.mesh().config()));
  manifest.set_has_chosen_layout(store.mesh().hides_replicas() && store.plan_is_final());
  if (store.plan_is_final()) *manifest.mutable_plan() = *store.plan();
  return manifest;
}

void write_now(const ParameterStore& store, const Draft& draft, std::span<const Item> items) {
  Job& job = store.mesh().job();
  const std::optional<Blame> failure = job.abort_on_error([&] {
    CheckpointWriter writer(job.world(), draft, own_types(store.mesh(), items));
    for_own_tensors(store, items, [&](const at::Tensor& tensor) { writer.append(tensor); });
    return writer.commit();
  });
  if (failure) throw Blame(*failure);
}

// The thread has connections of its own, and touches nothing of the model.
void write_in_background(const ParameterStore& store, Claim& claim, Draft draft, std::span<const Item> items) {
  Job& job = store.mesh().job();
  std::vector<at::Tensor> copies;
  Group* ranks = job.abort_on_error([&] {
    for_own_tensors(store, items, [&](const at::Tensor& tensor) {
      claim.attempt([&] { copies.push_back(TensorType::of(tensor).empty().copy_(contents_of(tensor).to_dense())); });
    });
    return &job.world(Job::Purpose::kCheckpoints);
  });
  agree(job, claim);
  start_background_task(
      [ranks, draft = std::move(draft), types = own_types(store.mesh(), items), copies = std::move(copies)]() mutable {
        const std::exception_ptr failure = failure_of([&] {
          CheckpointWriter writer(*ranks, draft, types);
          for (at::Tensor& copy : copies) writer.append(std::exchange(copy, {}));
          // All ranks learn of a failure, but at different times. One passes it on, so that it is thrown once.
          if (const std::optional<Blame> blame = writer.commit(); blame && ranks->rank() == 0) throw Blame(*blame);
        });
        if (!failure) return;
        throw Error(
            absl::StrCat("the checkpoint that was being written in the background is lost, and those before it "
                         "are kept. The cause: ",
                         message_of(failure)));
      });
}

}  // namespace

std::string planning_settings(proto::Config config) {
  config.clear_seed();
  config.clear_timeout_seconds();
  config.clear_report_dir();
  config.clear_stop_on_signal();
  config.clear_static_mode();
  return proto::to_string(config);
}

void save_checkpoint(ParameterStore& store, const Stepper& stepper, Claim claim, const fs::path& folder,
                     const Optimizers& optimizers, const CheckpointOptions& options, const Damaged& damaged) {
  Job& job = store.mesh().job();
  Digest arguments = Digest().add(folder.string()).add(optimizers.size()).add(options.keep).add(options.background);
  if (!options.frozen) arguments.add_all(store.tensors()->trainable());
  claim.arguments = arguments.value();
  claim.arguments_are = "folders, numbers of optimizers, `keep` or `background`, or parameters left out";
  proto::Checkpoint own;
  std::vector<Item> items;
  agree_after(job, claim, [&] {
    if (folder.empty()) throw Error("save_checkpoint was given an empty path. Name a folder.");
    if (options.keep < 1)
      throw Error(absl::StrCat("CheckpointOptions::keep must be 1 or more, not ", options.keep, "."));
    check_optimizers(store, optimizers);
    items = list_items(store, optimizers, options.frozen, own);
    describe_rank(store.mesh(), stepper, options, own);
  });

  Draft draft{.keep = options.keep, .damaged = damaged};
  agree_after(job, claim, [&] {
    if (job.rank() == 0) draft.path = begin_checkpoint(folder).filename();
  });
  job.abort_on_error([&] {
    // The program may change its working directory while a thread writes.
    draft.path = fs::absolute(folder) / broadcast(job.world(), draft.path.string(), 0);
    draft.manifest = merge(store, stepper, all_gather(job.world(), own.SerializeAsString()));
    store.align_buffers();
  });
  options.background ? write_in_background(store, claim, std::move(draft), items) : write_now(store, draft, items);
}

}  // namespace pipewright
