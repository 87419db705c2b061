#include "engine/step/recorded_step.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <deque>

#include "engine/loss/joined_outputs.h"
#include "engine/parameters/gathers.h"
#include "engine/parameters/shard_exchange.h"
#include "engine/runtime/evaluator.h"
#include "engine/step/kept_tensors.h"
#include "ir/operators.h"
#include "proto/limits.h"
#include "tensors/device_label.h"
#include "tensors/transfers.h"
#include "tracer/gradient_hooks.h"
#include "tracer/recorder.h"

namespace pipewright {
namespace {

std::optional<at::ScalarType> autocast_of(const proto::Config& config) {
  if (config.fp16()) return at::kHalf;
  return config.bf16() ? std::optional(at::kBFloat16) : std::nullopt;
}

// A batch on a GPU comes to the host in one piece, where the program and the engine can read it without waiting.
void keep_on_host(std::span<const detail::BoundMicrobatch> batch) {
  std::vector<at::Tensor> members;
  for (const detail::BoundMicrobatch& microbatch : batch) {
    for (const auto& [tensor, axis] : microbatch.cuts.tensors) members.push_back(tensor);
  }
  pipewright::keep_on_host(members);
}

// A session holds the recordings of one collective call, and serves the reads of activations during them.
class Session {
 public:
  Session(ParameterStore& store, StepContext& context, const CallScope& scope, Claim claim)
      : store_(store),
        context_(context),
        scope_(scope),
        claim_(std::move(claim)),
        fake_mode_(*store.tensors()),
        rank_(store.pipeline_rank()),
        evaluator_(std::in_place, rank_) {
    context.device = store.mesh().device().get();
    // The replicas are about to serve each other's reads, so all must be making this call.
    if (is_sharded()) agree(store.mesh().job(), claim_);
    current = this;
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { current = nullptr; }

  static inline thread_local Session* current = nullptr;

  // Agrees within the replica. The others may need its shards until they have stopped reading.
  void agree_in_replica(const Claim& claim) const {
    agree_within(store_.mesh().job(), store_.mesh().whole_replica(), claim, [&] { serve_others(); });
  }
  bool is_sharded() const { return store_.plan() && store_.mesh().layout().shards() > 1; }
  void serve_others() const {
    if (!is_sharded()) return;
    store_.mesh().job().abort_on_error([&] { ShardExchange(rank_, nullptr, /*are_in_step=*/false).settle(); });
  }

  void record(std::vector<detail::BoundMicrobatch> batch, RandomKey random) {
    if (std::ssize(batch) > proto::kMostMicrobatches) {
      throw Error(absl::StrCat("a step takes up to ", proto::kMostMicrobatches, " microbatches, not ", batch.size(),
                               ". Spread them over several steps, with accumulate."));
    }
    has_batch_ = true;
    for (const detail::BoundMicrobatch& microbatch : batch) rows_.push_back(microbatch.rows);
    for (size_t i = 0; i < batch.size(); ++i) {
      Recording& recording = recordings_.emplace_back();
      try {
        begin(recording, random.child(i));
        record_or_replay(std::exchange(batch[i], {}), recording, /*is_last=*/i + 1 == batch.size());
      } catch (...) {
        if (verdict_) throw;
        std::throw_with_nested(Error(absl::StrCat(
            claim_.call == Call::kRun ? "in run, " : absl::StrCat("in the step function on microbatch ", i, ", "),
            context_.model->describe_place(recording.latest_parameter), ": ", message_of(std::current_exception()))));
      }
    }
    std::ranges::for_each(recordings_, insert_hooks);
  }
  bool has_batch() const { return has_batch_; }
  const char* not_static() const { return not_static_; }

  // Records one more call, which starts from the buffers as they were before the step and leaves no trace in them.
  // Returns null if the step function fails.
  const Recording* record_aside(const std::function<detail::BoundMicrobatch()>& bind, RandomKey random) {
    StepContext context(context_.model, context_.shapes, context_.training);
    context.has_replicas = context_.has_replicas;
    context.device = context_.device;
    context.is_for_gpu = context_.is_for_gpu;
    context.snapshots = context_.snapshots;
    context.buffers.rewind(context_.buffers);
    evaluator_.emplace(rank_);
    begin(aside_, random);
    const bool has_failed = failure_of([&] { record_one(bind(), context, aside_, nullptr); }) != nullptr;
    rethrow_verdict();
    insert_hooks(aside_);
    hand_over_kept(aside_, recordings_.back());
    return has_failed ? nullptr : &aside_;
  }

  // Every rank of the replica must be at the same read.
  std::vector<at::Tensor> read(std::span<const ValueId> wanted, std::span<const ValueId> live) {
    rethrow_verdict();
    Claim claim = current_claim();
    claim.graph = Digest(claim.graph).add_all(wanted).value();
    claim.describe = [rest = claim.describe] { return rest() + " so far, and reads an activation"; };
    std::vector<at::Tensor> contents;
    verdict_ = failure_of([&] {
      agree_in_replica(claim);
      contents = store_.mesh().job().abort_on_error([&] { return evaluator_->read(wanted, live); });
    });
    rethrow_verdict();
    return contents;
  }

  at::Tensor gather(const at::Tensor& rows) {
    rethrow_verdict();
    at::Tensor all;
    verdict_ = failure_of([&] {
      if (is_sharded()) agree_in_replica(current_claim());
      serve_others();
      all = gather_replicas(store_.mesh(), rows);
    });
    rethrow_verdict();
    return all;
  }

  // Gives every rank of the replica the same outputs for what the program keeps.
  void add_kept_outputs() {
    store_.mesh().job().abort_on_error(
        [&] { pipewright::add_kept_outputs(store_.mesh().whole_replica(), recordings_); });
  }

  // Runs `work`, and returns this rank's claim after it. If an earlier read has failed, it throws that failure.
  template <class Work>
  Claim claim_after(Work&& work) {
    claim_.attempt(std::forward<Work>(work));
    rethrow_verdict();
    for (Recording& recording : recordings_) claim_.flag |= forget_dropped(recording);
    return current_claim();
  }

  std::deque<Recording>& recordings() { return recordings_; }

 private:
  void begin(Recording& recording, RandomKey random) {
    recording.random = random;
    evaluator_->begin(recording);
  }

  void record_or_replay(detail::BoundMicrobatch microbatch, Recording& recording, bool is_last) {
    constexpr size_t kMostScripts = 4;
    for (const Script& script : scripts_) {
      if (script.replay(microbatch, context_, recording)) return;
    }
    if (!store_.mesh().config().static_mode() || is_last || not_static_ != nullptr)
      return record_one(microbatch, context_, recording, nullptr);

    if (scripts_.size() == kMostScripts) scripts_.pop_back();
    Script& script = scripts_.emplace_front(microbatch, context_, recording);
    record_one(microbatch, context_, recording, &script);
    microbatch = {};
    not_static_ = script.finish();
  }

  void record_one(const detail::BoundMicrobatch& microbatch, StepContext& context, Recording& recording,
                  Script* script) {
    recording.graph.nodes.reserve(recordings_.front().graph.nodes.size());
    recording.graph.values.reserve(recordings_.front().graph.values.size());

    // The caller's autocast comes before the config's. See DeviceFront for a program that stays on the CPU.
    const bool sees_cpu = context.model->device().is_cpu();
    std::optional<at::ScalarType> dtype = scope_.autocast(context.device);
    if (!dtype && sees_cpu) dtype = scope_.autocast(at::kCPU);
    if (!dtype) dtype = autocast_of(store_.mesh().config());
    const ModeGuard modes(context.training && scope_.grad_mode());
    const AutocastGuard on_cpu(at::kCPU, sees_cpu ? dtype : scope_.autocast(at::kCPU));
    const AutocastGuard on_device(context.device.type(), dtype);
    const ReadValue read = [&](ValueId value, std::span<const ValueId> live) {
      return this->read({&value, 1}, live).front();
    };
    pipewright::record(microbatch, context, read, recording, script);
  }

  // The step function may have caught the failure of a read, but the other ranks have moved on.
  void rethrow_verdict() const {
    if (verdict_) std::rethrow_exception(verdict_);
  }

  Claim current_claim() const {
    Claim claim = claim_;
    Digest graph(aside_.graph.structure.value());
    Digest known(aside_.known_digest.value());
    size_t operators = 0;
    for (const Recording& recording : recordings_) {
      graph.add(recording.graph.structure.value());
      known.add(recording.known_digest.value());
      for (const double weight : recording.pool_weights) known.add(std::bit_cast<uint64_t>(weight));
      for (const LossTerm& term : recording.terms) known.add(std::bit_cast<uint64_t>(term.coefficient));
      operators += recording.graph.nodes.size();
    }
    claim.rows = Digest().add(has_batch_).add_all(rows_).value();
    claim.graph = graph.value();
    claim.known = known.value();
    claim.describe = [this, operators] {
      if (rows_.empty()) return std::string("no rows");
      return absl::StrCat(claim_.call == Call::kRun ? "" : absl::StrCat(absl::StrJoin(rows_, " + "), " rows and "),
                          operators, " operators");
    };
    return claim;
  }

  ParameterStore& store_;
  StepContext& context_;
  const CallScope& scope_;
  Claim claim_;
  ModelTensors::FakeMode fake_mode_;
  PipelineRank rank_;
  std::optional<Evaluator> evaluator_;
  GeneratorGuard generator_;
  std::deque<Recording> recordings_;
  Recording aside_;
  std::deque<Script> scripts_;  // The latest comes first.
  const char* not_static_ = nullptr;
  bool has_batch_ = false;
  std::vector<int64_t> rows_;
  std::exception_ptr verdict_;
};

detail::BoundBatch cut(const StepRequest& request, const CallScope& scope, at::Device device, detail::Cutting cutting) {
  // Grad mode is the caller's here, so that a slice of a trainable tensor is still seen to be trainable.
  const at::AutoGradMode grad_mode(scope.grad_mode());
  cutting.part = request.part;
  detail::BoundBatch batch = request.bind(cutting);
  if (batch && !device.is_cpu()) keep_on_host(*batch);
  return batch;
}

DerivedLoss record_and_derive(const ParameterStore& store, Session& session, LossDeriver& deriver,
                              const CallScope& scope, const StepRequest& request) {
  const Mesh& mesh = store.mesh();
  detail::BoundBatch batch = cut(request, scope, mesh.device().get(), {request.microbatches});
  if (!batch) return {};
  const bool is_given = std::ranges::any_of(*batch, &detail::BoundMicrobatch::is_given);
  const bool can_double = std::ranges::none_of(*batch, [](const auto& one) { return one.cuts.has_ranges; });
  const RandomKey random = request.random.child(mesh.replica());
  session.record(*std::move(batch), random);

  std::vector<Recording*> microbatches;
  for (Recording& recording : session.recordings()) microbatches.push_back(&recording);
  if (microbatches.empty()) return {};
  if (request.loss) {
    if (mesh.config().loss_scope() == proto::Config::REPLICA)
      throw Error("a `loss` of the outputs is over all replicas, but the config has loss_scope=replica. Remove one.");
    const RandomKey shared = request.random.child(mesh.layout().replicas());
    return {std::make_shared<const Tail>(tail_of_outputs(request.loss, shared, microbatches))};
  }
  const auto record_again = [&](bool twice) -> const Recording* {
    if (twice && !can_double) return nullptr;
    return session.record_aside([&] { return cut(request, scope, mesh.device().get(), {1, twice})->front(); },
                                random.child(microbatches.size()));
  };
  const bool joins_parts = mesh.config().loss_scope() != proto::Config::REPLICA;
  DerivedLoss loss = deriver.derive(
      microbatches, {.model = *store.tensors(),
                     .is_by_microbatch = is_given || mesh.config().loss_scope() == proto::Config::MICROBATCH,
                     .has_replicas = joins_parts && (request.as_replica || mesh.layout().replicas() > 1),
                     .accumulates = joins_parts && request.accumulates,
                     .memory_limit = mesh.device().cluster().memory_limit(mesh.config()),
                     .record_again = record_again});
  for (const Recording* microbatch : microbatches) check_hooks_are_reached(*microbatch, *store.tensors());
  return loss;
}

bool has_draws(const Recording& recording) {
  // Dropout is a random operator even where it is turned off.
  const auto draws = [&](const Node& node) {
    if (!node.draw || node.op->is_custom()) return false;
    const OperatorView op{recording.graph, node};
    const std::string& name = node.op->builtin;
    const c10::IValue* rate = op.argument_named(name.ends_with("attention")   ? "dropout_p"
                                                : name.starts_with("dropout") ? "p"
                                                                              : "dropout");
    const c10::IValue* is_training = op.argument_named("train");
    return (rate == nullptr || rate->toDouble() > 0) &&
           (is_training == nullptr || !is_training->isBool() || is_training->toBool());
  };
  return std::ranges::any_of(recording.graph.nodes, draws) ||
         std::ranges::any_of(recording.provenance, &Provenance::is_drawn);
}

}  // namespace

RecordedStep record_step(ParameterStore& store, Compiler& compiler, LossDeriver& deriver, StepContext& context,
                         const CallScope& scope, const StepRequest& request) {
  RecordedStep step;
  context.has_replicas = request.as_replica || store.mesh().layout().replicas() > 1;
  context.trains_outputs = request.loss != nullptr;
  Session session(store, context, scope, request.claim);
  const Claim claim =
      session.claim_after([&] { step.loss = record_and_derive(store, session, deriver, scope, request); });
  if (session.is_sharded()) session.agree_in_replica(claim);
  session.serve_others();
  if (agree(store.mesh().job(), claim)) session.add_kept_outputs();
  step.has_batch = session.has_batch();
  step.not_static = session.not_static();

  // A read has run the recorded operators, and the step must see the same draws as it did.
  const bool may_draw =
      std::ranges::none_of(session.recordings(), [](const Recording& one) { return one.first_read.has_value(); });
  absl::flat_hash_map<uint64_t, std::shared_ptr<const Graph>> graphs;
  for (Recording& recording : session.recordings()) {
    add_sparse_rows(recording, step.sparse_rows);
    step.has_draws |= request.claim.call == Call::kVerify && has_draws(recording);
    std::shared_ptr<const Graph>& graph = graphs[recording.graph.structure.value()];
    if (graph == nullptr) {
      graph = store.mesh().job().abort_on_error([&] { return compiler.optimize(recording.graph, may_draw); });
      step.as_recorded[graph.get()] = std::move(recording.graph);
    }
    step.microbatches.push_back({graph, recording.rows, std::move(recording.known), recording.random,
                                 std::move(recording.terms), std::move(recording.pool_weights), recording.lacks_term,
                                 std::move(recording.gpu_outputs), std::move(recording.kept)});
    Microbatch& microbatch = step.microbatches.back();
    for (RequestedHook& hook : recording.hooks) microbatch.hooks.push_back(std::move(hook.call));
    if (graph->liveness)
      microbatch.live_rows =
          store.mesh().job().abort_on_error([&] { return graph->liveness->find(*graph, microbatch.known); });
    if (!step.first_read) step.first_read = recording.first_read;
    if (!step.first_batch_norm) step.first_batch_norm = recording.first_batch_norm;
    if (!step.first_synchronized_norm) step.first_synchronized_norm = recording.first_synchronized_norm;
  }
  return step;
}

at::Tensor gather_in_step(const at::Tensor& rows) {
  ABSL_CHECK(Session::current != nullptr);
  const c10::impl::ExcludeDispatchKeyGuard untraced(kTracerKey);
  return Session::current->gather(rows);
}

void compile_again(RecordedStep& step, Compiler& compiler) {
  std::map<const Graph*, Graph> recorded = std::exchange(step.as_recorded, {});
  std::map<std::shared_ptr<const Graph>, std::shared_ptr<const Graph>> replacements;
  for (Microbatch& microbatch : step.microbatches) {
    std::shared_ptr<const Graph>& graph = replacements[microbatch.graph];
    if (graph == nullptr) {
      Graph& source = recorded.at(microbatch.graph.get());
      graph = compiler.optimize(source, /*may_draw=*/!step.first_read);
      step.as_recorded[graph.get()] = std::move(source);
    }
    microbatch.graph = graph;
    if (graph->liveness) microbatch.live_rows = graph->liveness->find(*graph, microbatch.known);
  }
}

NamedTensors record_and_run(ParameterStore& store, StepContext& context, const CallScope& scope, RandomKey random,
                            const std::function<NamedTensors()>& code) {
  Session session(store, context, scope, store.mesh().claim(Call::kRun));
  const Claim claim =
      session.claim_after([&] { session.record({{1, [&] { return StepOutput{.tensors = code()}; }}}, random); });
  session.agree_in_replica(claim);
  session.add_kept_outputs();

  const Recording& recording = session.recordings().front();
  const Graph& graph = recording.graph;
  const std::vector<at::Tensor> contents = session.read(graph.results(), {});
  session.serve_others();
  auto next = contents.begin();
  NamedTensors outputs;
  for (const auto& [name, value] : graph.outputs) {
    if (is_kept_output(name)) {
      fill_kept(recording.kept, name, graph.type(value), *next++, std::nullopt);
    } else {
      outputs[name] = upload(*next++, recording.gpu_outputs.contains(name) ? context.device : at::kCPU);
    }
  }
  for (const auto& [buffer, value] : graph.states) context.model->buffers()[buffer].tensor.copy_(*next++);
  return outputs;
}

}  // namespace pipewright
