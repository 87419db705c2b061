#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <ranges>

#include "engine/saving/checkpoints.h"
#include "engine/saving/saved_optimizer.h"
#include "engine/saving/weights.h"
#include "engine/transport/collectives.h"
#include "partitioner/expectations.h"
#include "proto/config.h"
#include "proto/validation.h"

namespace pipewright {
namespace {

namespace fs = std::filesystem;

// The ranks share the work of checking. Returns the first damage that any of them met.
std::string open_together(Job& job, Claim& claim, OpenCheckpoint& found) {
  std::string damage;
  agree_after(job, claim, [&] {
    try {
      found.manifest = read_manifest(found.path);
      for (int part = job.rank(); part < found.manifest.parts_size(); part += job.size())
        verify_part(found.path, part, found.manifest.parts(part));
      found.tensors = open_parts(found.path, found.manifest);
    } catch (const Damage& error) {
      damage = error.what();
    }
  });
  const std::vector<std::string> all = job.abort_on_error([&] { return all_gather(job.world(), damage); });
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  return first == all.end() ? "" : *first;
}

std::optional<OpenCheckpoint> newest_whole(Mesh& mesh, Claim& claim, const fs::path& folder, Damaged& damaged) {
  Job& job = mesh.job();
  constexpr char kBetween = '\0';
  std::string paths;
  std::string foreign;
  agree_after(job, claim, [&] {
    if (folder.empty()) throw Error("resume was given an empty path. Name a folder.");
    if (job.rank() != 0) return;
    for (const fs::path& path : checkpoints_at(folder)) paths += path.string() + kBetween;
    if (paths.empty()) foreign = describe_foreign_checkpoints(folder);
  });
  paths = job.abort_on_error([&] { return broadcast(job.world(), paths, 0); });

  std::vector<std::string> damages;
  for (const std::string_view path : absl::StrSplit(paths, kBetween, absl::SkipEmpty())) {
    OpenCheckpoint found{path};
    if (std::string damage = open_together(job, claim, found); !damage.empty()) {
      damaged.insert(fs::weakly_canonical(found.path));
      damages.push_back(std::move(damage));
      continue;
    }
    const std::string warning =
        absl::StrCat(absl::StrJoin(damages, " "), " Resuming from an older checkpoint, ", path, ".");
    if (!damages.empty()) mesh.warn_once(warning, warning);
    return found;
  }
  if (!foreign.empty()) {
    const std::string warning = absl::StrCat(
        "there is no checkpoint of Pipewright's in ", folder.string(), ", so nothing is resumed.", foreign,
        " To start from the weights in one, give it to load_weights, or to `pipewright train` as --weights.");
    mesh.warn_once(warning, warning);
  }
  if (damages.empty()) return std::nullopt;
  throw Error(absl::StrCat("no checkpoint in ", folder.string(), " is whole. ", absl::StrJoin(damages, " "),
                           " Restore one from a copy, or to start afresh, move them away."));
}

// A replica that the saving job did not have keeps its own generator, rather than repeat another's draws.
void restore_progress(Mesh& mesh, Progress& progress, const proto::Checkpoint& manifest) {
  mesh.set_seed({manifest.seed()});
  progress.train_steps = manifest.train_steps();
  progress.eval_steps = manifest.eval_steps();
  if (progress.loss_scale && manifest.has_loss_scale())
    progress.loss_scale = {manifest.loss_scale().scale(), manifest.loss_scale().steps()};
  const proto::Checkpoint::Rank* nearest = nullptr;
  for (const proto::Checkpoint::Rank& rank : manifest.ranks()) {
    if (rank.replica() == mesh.visible_replica() && rank.partition() <= mesh.partition()) nearest = &rank;
  }
  if (nearest == nullptr) return;
  progress.runs = nearest->runs();
  std::string state = nearest->generator();
  at::Generator(at::detail::getDefaultCPUGenerator())
      .set_state(at::from_blob(state.data(), {std::ssize(state)}, at::kByte));
}

// Resolving gives its default to any field that the version which saved it did not have.
bool has_same_settings(const Mesh& mesh, const proto::Checkpoint& manifest) try {
  const proto::Config saved = proto::resolve(proto::parse_config(manifest.config()), mesh.job().size());
  return planning_settings(saved) == planning_settings(mesh.config());
} catch (const Error&) {
  return false;
}

// What `given` sets itself stays.
proto::Config with_layout_of(const proto::Config& chosen, const proto::Config& given) {
  proto::Config config;
  config.set_partitions(chosen.partitions());
  config.set_ddp(chosen.ddp());
  config.set_microbatches(chosen.microbatches());
  config.set_tensor_parallel_degree(chosen.tensor_parallel_degree());
  config.set_sharded_data_parallel_degree(chosen.sharded_data_parallel_degree());
  config.set_shard_optimizer_state(chosen.shard_optimizer_state());
  config.set_offload_activations(chosen.offload_activations());
  config.set_offload_optimizer(chosen.offload_optimizer());
  config.MergeFrom(given);
  return config;
}

// Returns the layout that the planner chose for the saving job, if this one has as many ranks and the same settings.
std::optional<proto::Config> saved_layout(const Mesh& mesh, proto::Config given,
                                          const proto::Checkpoint& manifest) try {
  if (!mesh.awaits_layout() || !manifest.has_chosen_layout()) return std::nullopt;
  proto::validate(manifest.plan());
  if (ranks_of(manifest.plan()) != mesh.job().size()) return std::nullopt;
  const proto::Config saved = proto::parse_config(manifest.config());
  given.clear_layout();
  given.set_device(mesh.config().device());
  given.set_trace_device(mesh.config().trace_device());
  const proto::Config resolved = proto::resolve(with_layout_of(saved, given), mesh.job().size());
  return planning_settings(resolved) == planning_settings(saved) ? std::optional(resolved) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

// Returns the saved plan, if it is one for this layout and these parameters. They come in this module's order.
std::optional<proto::Plan> saved_plan(const ParameterStore& store, const proto::Checkpoint& manifest) {
  proto::Plan plan = manifest.plan();
  if (plan.partitions() != store.mesh().layout().partitions() || failure_of([&] { proto::validate(plan); }))
    return std::nullopt;
  std::map<std::set<std::string>, const proto::Plan::Parameter*> by_names;
  for (const proto::Plan::Parameter& parameter : manifest.plan().parameters())
    by_names[{parameter.names().begin(), parameter.names().end()}] = &parameter;
  plan.clear_parameters();
  for (const auto& [tensor, names] : store.tensors()->parameters()) {
    const auto found = by_names.find({names.begin(), names.end()});
    if (found == by_names.end()) return std::nullopt;
    *plan.add_parameters() = *found->second;
  }
  return plan.parameters_size() == manifest.plan().parameters_size() ? std::optional(plan) : std::nullopt;
}

// These two functions return the same answer on every rank.
bool takes_over(const ParameterStore& store, const proto::Plan& plan, const proto::Checkpoint& manifest) {
  return !store.plan_is_final() && !store.mesh().awaits_layout() && has_same_settings(store.mesh(), manifest) &&
         store.mesh().config().plan_file().empty() && plan.replicas() == store.mesh().layout().replicas();
}

bool is_placed_as(const ParameterStore& store, const proto::Plan& plan) {
  const Placement saved(plan);
  return store.plan_is_final() && std::ranges::all_of(std::views::iota(0, plan.parameters_size()), [&](int parameter) {
           return saved.holders(parameter) == store.placement().holders(parameter);
         });
}

}  // namespace

std::optional<Resumed> resume(ParameterStore& store, Stepper& stepper, Claim claim, const fs::path& folder,
                              const Optimizers& optimizers, Damaged& damaged) {
  claim.arguments = Digest().add(folder.string()).add(optimizers.size()).value();
  claim.arguments_are = "folders or numbers of optimizers";
  const std::optional<OpenCheckpoint> found = newest_whole(store.mesh(), claim, folder, damaged);
  if (!found) return std::nullopt;
  const proto::Checkpoint& manifest = found->manifest;

  if (const auto layout = saved_layout(store.mesh(), stepper.given_config(), manifest)) store.lay_out(*layout);
  const std::optional<proto::Plan> plan = saved_plan(store, manifest);
  const bool takes_plan = plan && takes_over(store, *plan, manifest);
  const bool same_placement = takes_plan || (plan && is_placed_as(store, *plan));

  WeightMatch weights;
  std::vector<SavedOptimizer> saved;
  agree_after(store.mesh().job(), claim, [&] {
    weights = match_weights(*store.tensors(), weights_among(found->tensors), {}, found->path.string(),
                            {manifest.left_out().begin(), manifest.left_out().end()});
    // A parameter that has a master in the checkpoint may be frozen now, and not for long.
    std::vector<bool> has_master = store.tensors()->trainable();
    for (size_t i = 0; const std::optional<FileTensor>& stored : weights.parameters) {
      if (stored && stored->type().dtype == at::kFloat) has_master[i] = true;
      ++i;
    }
    store.make_masters(has_master);
    if (!optimizers.empty() && std::ssize(optimizers) != manifest.optimizers_size()) {
      throw Error(absl::StrCat(found->path.string(), " has the state of ", manifest.optimizers_size(),
                               " optimizers, but resume was given ", optimizers.size(),
                               ". Pass the same ones, or none to take the weights alone."));
    }
    for (int i = 0; i < std::ssize(optimizers); ++i)
      saved.emplace_back(store, *found, optimizers[i], i, same_placement);
  });

  store.mesh().job().abort_on_error([&] {
    for (const ModelTensors::Entry& parameter : store.tensors()->parameters()) parameter.tensor.mutable_grad().reset();
    assign_weights(store, weights);
    if (takes_plan) stepper.adopt(*plan, {});
    for (int i = 0; i < std::ssize(optimizers); ++i) {
      saved[i].restore();
      stepper.updater().note_state(optimizers[i]);
    }
    restore_progress(store.mesh(), stepper.progress(), manifest);
  });
  agree(store.mesh().job(), claim);
  return Resumed{{manifest.user_data().begin(), manifest.user_data().end()}};
}

}  // namespace pipewright
