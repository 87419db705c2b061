#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pipewright/batch.h"
#include "pipewright/checkpoint.h"
#include "pipewright/config.h"
#include "pipewright/plan.h"
#include "pipewright/slice.h"
#include "pipewright/step.h"
#include "pipewright/verification.h"
#include "pipewright/world.h"

namespace pipewright {

// A DistributedModel spreads a module over the ranks of a world. The first step plans the cuts; from then on each rank
// keeps only its own parameters. They keep their identity, so an optimizer made from the module's parameters still
// holds them.
//
// The constructor, the steps, prepare, clip_grad_norm, update, the gathers, loading and saving are collective: every
// rank makes them, in the same order. An Error from before any tensor moved reaches every rank, and leaves the model as
// it was.
class DistributedModel {
 public:
  // Rank 0's parameters, buffers and seed become everyone's.
  DistributedModel(const World& world, std::shared_ptr<torch::nn::Module> module, const Config& config);
  DistributedModel(DistributedModel&&) noexcept;
  DistributedModel& operator=(DistributedModel&&) noexcept;
  ~DistributedModel();

  // Computes the loss and its gradients. The ranks of one pipeline pass the same batch; replicas pass different ones.
  // `step` takes one microbatch and returns its loss or a StepOutput. It runs on every rank, once per microbatch, and
  // once more where that is needed to tell what it would give on the whole batch.
  template <class Batch, class Step>
  StepResult train_step(const Batch& batch, Step&& step, const StepOptions& options = {}) {
    return train(detail::binder(batch, step), options);
  }
  // Works like train_step, but without gradients. It does not call the module's eval().
  template <class Batch, class Step>
  StepResult eval_step(const Batch& batch, Step&& step) {
    return evaluate(detail::binder(batch, step));
  }
  // Compares the gradients of train_step with those of the same batch as one microbatch on each replica, without
  // rewrites. That needs the memory for it. Gradients, buffers and later draws stay as they were.
  template <class Batch, class Step>
  Verification verify(const Batch& batch, Step&& step, const JoinedLoss& loss = {}) {
    return compare(detail::binder(batch, step), loss);
  }
  // Runs any code that uses the model without gradients, such as generation. The call is collective within one pipeline
  // only.
  NamedTensors run(const std::function<NamedTensors()>& code);
  // Plans, or plans again, for training on this batch, which should be the largest expected. The call is optional, and
  // runs no step. The optimizers tell the planner how much state they keep, and that state moves with its parameters;
  // so pass every optimizer that has been stepped.
  template <class Batch, class Step>
  void prepare(const Batch& batch, Step&& step, const Optimizers& optimizers = {}, const JoinedLoss& loss = {}) {
    plan_for(detail::binder(batch, step), optimizers, loss);
  }

  // Scales the gradients so that the whole model's norm is at most `max_norm`. Returns the norm before that.
  double clip_grad_norm(double max_norm);
  // Steps the optimizer on this rank's parameters and clears its gradients. Returns false if the step was skipped
  // because a gradient overflowed under fp16.
  bool update(torch::optim::Optimizer& optimizer);

  int partition() const;
  int replica() const;
  int replicas() const;
  // Returns the Slice that picks this replica's rows of a batch that all replicas share.
  Slice replica_slice() const;
  // Throws an Error if there is no plan yet. The first step or prepare makes one.
  Plan plan() const;
  NamedTensors local_parameters() const;

  // Returns every replica's rows, joined along axis 0. Their counts may differ; an undefined tensor stands for no rows.
  at::Tensor gather_replicas(const at::Tensor& rows);
  // Returns the whole model under the module's own names, on the CPU of every rank. Use it for tests and small models.
  NamedTensors gather_state();
  // Gathers the gradients in the same way. It leaves out parameters that have none.
  NamedTensors gather_gradients();
  // Returns copies of the named parameters and buffers, as save_weights would write them, on the CPU of rank 0. The
  // other ranks get nothing.
  NamedTensors gather_weights(const std::vector<std::string>& names);
  // Returns a meta tensor with the shape and the dtype that gather_weights gives, for each name that a file of weights
  // may have. The call is not collective.
  NamedTensors weight_types() const;
  // These return the norm of each whole gradient or parameter, under the first of its names, on every rank.
  std::map<std::string, double> gradient_norms();
  std::map<std::string, double> parameter_norms();

  // Loads a safetensors file, or a folder as Hugging Face publishes it. Each rank reads the tensors that it holds.
  LoadReport load_weights(const std::filesystem::path& safetensors_file_or_folder, const LoadOptions& options = {});
  // Saves parameters and buffers, each under the first of its names. Rank 0 writes the file.
  void save_weights(const std::filesystem::path& safetensors_file);
  // Adds a checkpoint to `dir`, which all machines must see. It holds no gradients, so save after an update.
  void save_checkpoint(const std::filesystem::path& dir, const Optimizers& optimizers,
                       const CheckpointOptions& options = {});
  // Returns when a save in the background is on the disk, and throws if it has failed. Otherwise the first collective
  // call after the failure throws it. Saving, resuming, the destructor and the exit of the process also wait.
  void wait_for_checkpoint();
  // Loads the newest whole checkpoint in `dir`, or the one that `dir` is, whatever layout saved it. Returns nullopt if
  // there is none, with a warning that names other programs' checkpoints there. Throws an Error if all are damaged.
  // Without optimizers it leaves their state out.
  std::optional<Resumed> resume(const std::filesystem::path& dir, const Optimizers& optimizers);

 private:
  struct Impl;

  StepResult train(const detail::BindBatch& bind, const StepOptions& options);
  StepResult evaluate(const detail::BindBatch& bind);
  Verification compare(const detail::BindBatch& bind, const JoinedLoss& loss);
  void plan_for(const detail::BindBatch& bind, const Optimizers& optimizers, const JoinedLoss& loss);

  std::unique_ptr<Impl> impl_;
};

}  // namespace pipewright
