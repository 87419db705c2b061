#include <ATen/ATen.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/optimizer_options.h"
#include "engine/checkpoints.h"
#include "engine/relocation.h"
#include "engine/transport/exchange.h"
#include "engine/update/optimizer_state.h"
#include "engine/update/optimizer_step.h"
#include "proto/config.h"

namespace pipewright {
namespace {

namespace fs = std::filesystem;

// A tensor that a rank of this partition writes.
struct Item {
  NamedType named;
  at::Tensor tensor;
  int writer;
  bool is_state;
};

// By parameter: of the ranks that hold it, the one that has least to write so far.
std::vector<int> choose_writers(const ModelCore& core) {
  std::vector<size_t> loads(core.job().size());
  std::vector<int> writers;
  for (int index = 0; const ModelTensors::Entry& parameter : core.tensors()->parameters()) {
    const int rank = std::ranges::min(core.layout().ranks_of(core.placement().holders(index++)), {},
                                      [&](int r) { return loads[r]; });
    loads[writers.emplace_back(rank)] += parameter.tensor.nbytes();
  }
  return writers;
}

// Also lists in `own` the states that this rank writes.
std::vector<Item> list_items(const ModelCore& core, const Optimizers& optimizers, proto::Checkpoint& own) {
  std::vector<Item> items;
  const std::vector<int> writers = choose_writers(core);
  std::vector<std::vector<const torch::optim::OptimizerOptions*>> options;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    *own.add_optimizers() = describe_optimizer(optimizer);
    options.push_back(options_by_parameter(*core.tensors(), optimizer));
  }
  for (size_t index = 0; const ModelTensors::Entry& parameter : core.tensors()->parameters()) {
    const int writer = writers[index++];
    if (core.layout().partition_of(writer) != core.partition()) continue;
    const TensorType type = TensorType::of(parameter.tensor);
    items.push_back({{weight_key(parameter.name()), type}, parameter.tensor, writer, false});
    for (int i = 0; i < std::ssize(optimizers); ++i) {
      const std::optional<ParameterState> state = read_state(optimizers[i], parameter.tensor);
      if (!state) continue;
      proto::Checkpoint::Optimizer::State listed;
      listed.set_parameter(parameter.name());
      listed.set_group(group_of(optimizers[i], options[i][index - 1]));
      listed.set_kind(state->kind);
      listed.set_step(state->step);
      listed.set_other_json(state->other_json);
      for (const auto& [name, tensor] : state->tensors) {
        listed.add_tensors(name);
        items.push_back({{state_key(i, name, parameter.name()), type}, tensor, writer, true});
      }
      if (writer == core.job().rank()) *own.mutable_optimizers(i)->add_states() = std::move(listed);
    }
  }
  for (const ModelTensors::Entry& buffer : core.tensors()->buffers()) {
    items.push_back({{weight_key(buffer.name()), TensorType::of(buffer.tensor)}, buffer.tensor, 0, false});
  }
  return items;
}

// A rank that cannot write still hands its shares to the others. Its failure is left in the claim.
void write_part(const ModelCore& core, const fs::path& draft, std::span<const Item> items, Claim& claim,
                proto::Checkpoint& own) {
  const auto attempt = [&](auto work) {
    if (!claim.failure) claim.failure = failure_of(work);
  };
  const int rank = core.job().rank();
  std::optional<SafetensorsWriter> writer;
  attempt([&] {
    if (std::error_code error; !fs::exists(draft, error)) {
      throw Error(absl::StrCat("this rank cannot see ", draft.string(),
                               ", which rank 0 has made. Save into a folder that all machines share."));
    }
    std::vector<NamedType> types;
    for (const Item& item : items) {
      if (item.writer == rank) types.push_back(item.named);
    }
    writer.emplace(part_file(draft, rank), types);
  });
  for (const Item& item : items) {
    const at::Tensor whole =
        item.is_state && core.shares() ? core.shares()->join(contents_of(item.tensor), item.named.type) : item.tensor;
    if (item.writer == rank) attempt([&] { writer->append(contents_of(whole)); });
  }
  attempt([&] {
    const OutputFile& file = writer->finish();
    own.add_parts()->set_bytes(file.size());
    own.mutable_parts(0)->set_crc32c(file.checksum());
  });
}

void describe_rank(const ModelCore& core, const Stepper& stepper, const CheckpointOptions& options,
                   proto::Checkpoint& own) {
  proto::Checkpoint::Rank& rank = *own.add_ranks();
  rank.set_replica(core.replica());
  rank.set_partition(core.partition());
  rank.set_runs(stepper.progress().runs);
  const at::Tensor generator = at::detail::getDefaultCPUGenerator().get_state();
  rank.set_generator(std::string(static_cast<const char*>(generator.const_data_ptr()), generator.nbytes()));
  if (core.partition() == 0) own.add_user_data(options.user_data);
}

// In either placement, the first ranks of the replicas come in the order of the replicas.
proto::Checkpoint merge(const ModelCore& core, const Stepper& stepper, std::span<const std::string> pieces) {
  proto::Checkpoint manifest;
  for (const std::string& text : pieces) {
    proto::Checkpoint piece;
    ABSL_CHECK(piece.ParseFromString(text));
    for (int i = 0; i < manifest.optimizers_size(); ++i) {
      manifest.mutable_optimizers(i)->mutable_states()->MergeFrom(piece.optimizers(i).states());
    }
    if (manifest.optimizers_size() > 0) piece.clear_optimizers();
    manifest.MergeFrom(piece);
  }
  const Progress& progress = stepper.progress();
  manifest.set_format(kCheckpointFormat);
  manifest.set_seed(core.seed().value);
  manifest.set_train_steps(progress.train_steps);
  manifest.set_eval_steps(progress.eval_steps);
  if (progress.loss_scale) {
    manifest.mutable_loss_scale()->set_scale(progress.loss_scale->scale);
    manifest.mutable_loss_scale()->set_steps(progress.loss_scale->steps);
  }
  for (const ModelTensors::Entry& buffer : core.tensors()->buffers()) {
    if (core.tensors()->is_transient(buffer)) manifest.add_transient_buffers(buffer.name());
  }
  manifest.set_config(planning_settings(core.config()));
  if (core.plan_is_final()) *manifest.mutable_plan() = *core.plan();
  return manifest;
}

}  // namespace

std::string planning_settings(proto::Config config) {
  config.clear_seed();
  config.clear_timeout_seconds();
  config.clear_report_dir();
  config.clear_stop_on_signal();
  return proto::to_string(config);
}

void save_checkpoint(ModelCore& core, const Stepper& stepper, Claim claim, const fs::path& folder,
                     const Optimizers& optimizers, const CheckpointOptions& options, const Damaged& damaged) {
  Job& job = core.job();
  claim.arguments = Digest().add(folder.string()).add(optimizers.size()).add(options.keep).value();
  claim.arguments_are = "folders, numbers of optimizers or `keep`";
  agree_after(job, claim, [&] {
    if (folder.empty()) throw Error("save_checkpoint was given an empty path. Name a folder.");
    if (options.keep < 1)
      throw Error(absl::StrCat("CheckpointOptions::keep must be 1 or more, not ", options.keep, "."));
    check_movable(core, optimizers);
    // Now, while a failure does not end the job.
    std::ranges::for_each(optimizers, describe_optimizer);
  });
  std::string draft;
  agree_after(job, claim, [&] {
    if (job.rank() == 0) draft = begin_checkpoint(folder).string();
  });
  const absl::Cleanup free_the_disk = [&] {
    if (std::error_code ignored; job.rank() == 0) fs::remove_all(draft, ignored);
  };

  const std::vector<std::string> pieces = job.or_end([&] {
    draft = broadcast(job.world(), draft, 0);
    core.align_buffers();
    proto::Checkpoint own;
    write_part(core, draft, list_items(core, optimizers, own), claim, own);
    describe_rank(core, stepper, options, own);
    return all_gather(job.world(), own.SerializeAsString());
  });
  agree(job, claim);
  agree_after(job, claim, [&] {
    if (job.rank() == 0) commit_checkpoint(draft, merge(core, stepper, pieces), options.keep, damaged);
  });
}

}  // namespace pipewright
