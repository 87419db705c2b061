#include <ATen/ATen.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/optimizer_options.h"
#include "engine/checkpoints.h"
#include "engine/transport/exchange.h"
#include "engine/update/optimizer_state.h"
#include "engine/update/optimizer_step.h"
#include "engine/weights.h"
#include "proto/config.h"
#include "proto/soundness.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

namespace fs = std::filesystem;

struct Found {
  fs::path path;
  proto::Checkpoint manifest;
  FileTensors tensors;
};

// The ranks share the work of checking. Returns the first damage that any of them met.
std::string open_together(Job& job, Claim& claim, Found& found) {
  std::string damage;
  agree_after(job, claim, [&] {
    try {
      found.manifest = read_manifest(found.path);
      for (int part = job.rank(); part < found.manifest.parts_size(); part += job.size())
        verify_part(found.path, found.manifest, part);
      found.tensors = open_parts(found.path, found.manifest);
    } catch (const Damage& error) {
      damage = error.what();
    }
  });
  const std::vector<std::string> all = job.or_end([&] { return all_gather(job.world(), damage); });
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  return first == all.end() ? "" : *first;
}

std::optional<Found> newest_whole(ModelCore& core, Claim& claim, const fs::path& folder, Damaged& damaged) {
  Job& job = core.job();
  constexpr char kBetween = '\0';
  std::string paths;
  agree_after(job, claim, [&] {
    if (folder.empty()) throw Error("resume was given an empty path. Name a folder.");
    if (job.rank() != 0) return;
    for (const fs::path& path : checkpoints_at(folder)) paths += path.string() + kBetween;
  });
  paths = job.or_end([&] { return broadcast(job.world(), paths, 0); });

  std::vector<std::string> damages;
  for (const std::string_view path : absl::StrSplit(paths, kBetween, absl::SkipEmpty())) {
    Found found{path};
    if (std::string damage = open_together(job, claim, found); !damage.empty()) {
      damaged.insert(fs::weakly_canonical(found.path));
      damages.push_back(std::move(damage));
      continue;
    }
    const std::string warning =
        absl::StrCat(absl::StrJoin(damages, " "), " Resuming from an older checkpoint, ", path, ".");
    if (!damages.empty()) core.warn_once(warning, warning);
    return found;
  }
  if (damages.empty()) return std::nullopt;
  throw Error(absl::StrCat("no checkpoint in ", folder.string(), " is whole. ", absl::StrJoin(damages, " "),
                           " Restore one from a copy, or to start afresh, move them away."));
}

class ShareOfFile final : public Source {
 public:
  ShareOfFile(FileTensor stored, const Shares& shares, TensorType parameter)
      : stored_(std::move(stored)), shares_(shares), parameter_(std::move(parameter)) {}

  at::Tensor read(const TensorType& /*type*/) const override {
    return shares_.cut(stored_.read(parameter_), parameter_);
  }

 private:
  FileTensor stored_;
  Shares shares_;
  TensorType parameter_;
};

at::Tensor deferred_state(const ModelCore& core, const FileTensor& stored, const at::Tensor& parameter) {
  const TensorType type = TensorType::of(parameter);
  if (!core.shares()) return without_contents(type, deferred_storage(std::make_shared<FileTensor>(stored)));
  return without_contents(core.shares()->type_of(type),
                          deferred_storage(std::make_shared<ShareOfFile>(stored, *core.shares(), type)));
}

// By parameter. Their tensors are deferred, since it may not yet be known which rank needs them.
std::map<int, ParameterState> states_of(const ModelCore& core, const Found& found, const Optimizers& optimizers,
                                        int optimizer) {
  const auto options = options_by_parameter(*core.tensors(), optimizers[optimizer]);
  absl::flat_hash_map<std::string_view, int> indices;
  for (int index = 0; const ModelTensors::Entry& parameter : core.tensors()->parameters()) {
    for (const std::string& name : parameter.names) indices[name] = index;
    ++index;
  }
  std::map<int, ParameterState> states;
  for (const proto::Checkpoint::Optimizer::State& listed : found.manifest.optimizers(optimizer).states()) {
    const auto unfit = [&] {
      return Error(absl::StrCat(found.path.string(), " has optimizer state for '", listed.parameter(),
                                "' that fits no parameter of the module."));
    };
    const auto index = indices.find(listed.parameter());
    if (index == indices.end()) throw unfit();
    const at::Tensor& parameter = core.tensors()->parameters()[index->second].tensor;
    if (const auto* own = options[index->second];
        own != nullptr && group_of(optimizers[optimizer], own) != listed.group()) {
      throw Error(absl::StrCat(found.path.string(), " has '", listed.parameter(), "' in the optimizer's group ",
                               listed.group(),
                               ", but here it is in another. Make the same groups, in the same order."));
    }
    ParameterState& state = states[index->second] = {listed.kind(), listed.step(), {}, listed.other_json()};
    for (const std::string& name : listed.tensors()) {
      const auto stored = found.tensors.find(state_key(optimizer, name, listed.parameter()));
      if (stored == found.tensors.end() || parameter.sizes() != at::IntArrayRef(stored->second.type().sizes))
        throw unfit();
      state.tensors[name] = deferred_state(core, stored->second, parameter);
    }
  }
  return states;
}

void restore_optimizer(ModelCore& core, torch::optim::Optimizer& optimizer, const proto::Checkpoint::Optimizer& saved,
                       const std::map<int, ParameterState>& states) {
  restore_options(optimizer, saved);
  // Adagrad cannot make its state again.
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!absl::EndsWithIgnoreCase(saved.kind(), "adagrad")) erase_state(optimizer, parameter);
    }
  }
  const auto held = options_by_parameter(*core.tensors(), optimizer);
  for (const auto& [index, state] : states) {
    if (held[index] == nullptr) continue;
    write_state(optimizer, core.tensors()->parameters()[index].tensor, state);
    for (const auto& [name, tensor] : state.tensors) core.fill_with(index, tensor);
  }
}

// A replica that the saving job did not have keeps its own generator, rather than repeat another's draws.
void restore_progress(ModelCore& core, Progress& progress, const proto::Checkpoint& manifest) {
  core.set_seed({manifest.seed()});
  progress.train_steps = manifest.train_steps();
  progress.eval_steps = manifest.eval_steps();
  if (progress.loss_scale && manifest.has_loss_scale())
    progress.loss_scale = {manifest.loss_scale().scale(), manifest.loss_scale().steps()};
  const proto::Checkpoint::Rank* nearest = nullptr;
  for (const proto::Checkpoint::Rank& rank : manifest.ranks()) {
    if (rank.replica() == core.replica() && rank.partition() <= core.partition()) nearest = &rank;
  }
  if (nearest == nullptr) return;
  progress.runs = nearest->runs();
  std::string state = nearest->generator();
  at::Generator(at::detail::getDefaultCPUGenerator())
      .set_state(at::from_blob(state.data(), {std::ssize(state)}, at::kByte));
}

// Resolving gives its default to any field that the version which saved it did not have.
bool has_same_settings(const ModelCore& core, const proto::Checkpoint& manifest) try {
  const proto::Config saved = proto::resolve(proto::parse_config(manifest.config()), core.job().size());
  return planning_settings(saved) == planning_settings(core.config());
} catch (const Error&) {
  return false;
}

// The same on every rank.
bool takes_plan(const ModelCore& core, const proto::Checkpoint& manifest) {
  const proto::Plan& plan = manifest.plan();
  const auto same = [](const proto::Plan::Parameter& planned, const ModelTensors::Entry& own) {
    return std::ranges::equal(planned.names(), own.names);
  };
  return !core.plan_is_final() && has_same_settings(core, manifest) && core.config().plan_file().empty() &&
         plan.partitions() == core.layout().partitions() && plan.replicas() == core.layout().replicas() &&
         std::ranges::equal(plan.parameters(), core.tensors()->parameters(), same) &&
         !failure_of([&] { proto::check_soundness(plan); });
}

}  // namespace

std::optional<Resumed> resume(ModelCore& core, Stepper& stepper, Claim claim, const fs::path& folder,
                              const Optimizers& optimizers, Damaged& damaged) {
  claim.arguments = Digest().add(folder.string()).add(optimizers.size()).value();
  claim.arguments_are = "folders or numbers of optimizers";
  const std::optional<Found> found = newest_whole(core, claim, folder, damaged);
  if (!found) return std::nullopt;
  const proto::Checkpoint& manifest = found->manifest;

  WeightMatch weights;
  std::vector<std::map<int, ParameterState>> states;
  agree_after(core.job(), claim, [&] {
    weights = match_weights(*core.tensors(), weights_among(found->tensors), {}, found->path.string());
    if (!optimizers.empty() && std::ssize(optimizers) != manifest.optimizers_size()) {
      throw Error(absl::StrCat(found->path.string(), " has the state of ", manifest.optimizers_size(),
                               " optimizers, but resume was given ", optimizers.size(),
                               ". Pass the same ones, or none to take the weights alone."));
    }
    for (int i = 0; i < std::ssize(optimizers); ++i) {
      check_optimizer(optimizers[i]);
      check_same_optimizer(optimizers[i], manifest.optimizers(i));
      states.push_back(states_of(core, *found, optimizers, i));
    }
  });

  core.job().or_end([&] {
    for (const ModelTensors::Entry& parameter : core.tensors()->parameters()) parameter.tensor.mutable_grad().reset();
    assign_weights(*core.tensors(), weights);
    if (takes_plan(core, manifest)) stepper.adopt(manifest.plan(), {});
    for (int i = 0; i < std::ssize(optimizers); ++i) {
      restore_optimizer(core, optimizers[i], manifest.optimizers(i), states[i]);
      stepper.note_state(optimizers[i]);
    }
    restore_progress(core, stepper.progress(), manifest);
  });
  agree(core.job(), claim);
  return Resumed{{manifest.user_data().begin(), manifest.user_data().end()}};
}

}  // namespace pipewright
