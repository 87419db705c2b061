#include "engine/step/recorded_step.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <deque>

#include "engine/runtime/evaluator.h"
#include "proto/limits.h"
#include "tracer/recorder.h"

namespace pipewright {
namespace {

std::optional<at::ScalarType> autocast_of(const proto::Config& config) {
  if (config.fp16()) return at::kHalf;
  return config.bf16() ? std::optional(at::kBFloat16) : std::nullopt;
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
        evaluator_(rank_) {}

  void record(std::vector<detail::BoundMicrobatch> batch, RandomKey random) {
    if (std::ssize(batch) > proto::kMostMicrobatches) {
      throw Error(absl::StrCat("a step takes up to ", proto::kMostMicrobatches, " microbatches, not ", batch.size(),
                               ". Spread them over several steps, with accumulate."));
    }
    has_batch_ = true;
    for (const detail::BoundMicrobatch& microbatch : batch) rows_.push_back(microbatch.rows);
    for (size_t i = 0; i < batch.size(); ++i)
      record_one(std::exchange(batch[i].step, nullptr), rows_[i], random.child(i));
  }
  bool has_batch() const { return has_batch_; }

  // Every rank of the pipeline must be at the same read.
  std::vector<at::Tensor> read(std::span<const ValueId> wanted, std::span<const ValueId> live) {
    rethrow_verdict();
    Claim claim = current_claim();
    claim.graph = Digest(claim.graph).add_all(wanted).value();
    claim.describe = [rest = claim.describe] { return rest() + " so far, and reads an activation"; };
    std::vector<at::Tensor> contents;
    verdict_ = failure_of([&] {
      agree_within(store_.mesh().job(), store_.mesh().pipeline(), claim);
      contents = store_.mesh().job().abort_on_error([&] { return evaluator_.read(wanted, live); });
    });
    rethrow_verdict();
    return contents;
  }

  // Runs `work`, and returns this rank's claim after it. If an earlier read has failed, it throws that failure.
  template <class Work>
  Claim claim_after(Work&& work) {
    claim_.attempt(std::forward<Work>(work));
    rethrow_verdict();
    return current_claim();
  }

  std::deque<Recording>& recordings() { return recordings_; }

 private:
  void record_one(const std::function<StepOutput()>& step, int64_t rows, RandomKey random) {
    Recording& recording = recordings_.emplace_back();
    recording.random = random;
    recording.graph.nodes.reserve(recordings_.front().graph.nodes.size());
    recording.graph.values.reserve(recordings_.front().graph.values.size());
    evaluator_.begin(recording);
    const ModeGuard modes(context_.training && scope_.grad_mode(),
                          scope_.autocast() ? scope_.autocast() : autocast_of(store_.mesh().config()));
    const ReadValue read = [&](ValueId value, std::span<const ValueId> live) {
      return this->read({&value, 1}, live).front();
    };
    try {
      pipewright::record(step, rows, context_, read, recording);
    } catch (...) {
      if (verdict_) throw;
      std::throw_with_nested(Error(absl::StrCat(
          claim_.call == Call::kRun ? "in run, "
                                    : absl::StrCat("in the step function on microbatch ", recordings_.size() - 1, ", "),
          context_.model->describe_place(recording.latest_parameter), ": ", message_of(std::current_exception()))));
    }
  }

  // The step function may have caught the failure of a read, but the other ranks have moved on.
  void rethrow_verdict() const {
    if (verdict_) std::rethrow_exception(verdict_);
  }

  Claim current_claim() const {
    Claim claim = claim_;
    Digest graph;
    Digest known;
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
  Evaluator evaluator_;
  GeneratorGuard generator_;
  std::deque<Recording> recordings_;
  bool has_batch_ = false;
  std::vector<int64_t> rows_;
  std::exception_ptr verdict_;
};

}  // namespace

RecordedStep record_step(ParameterStore& store, Compiler& compiler, StepContext& context, const CallScope& scope,
                         Claim claim, RandomKey random, const BindBatch& bind) {
  RecordedStep step;
  Session session(store, context, scope, std::move(claim));
  claim = session.claim_after([&] {
    detail::BoundBatch batch = [&] {
      // Grad mode is the caller's here, so that a slice of a trainable tensor is still seen to be trainable.
      const at::AutoGradMode grad_mode(scope.grad_mode());
      return bind(store.mesh().config().microbatches());
    }();
    if (batch) session.record(std::move(*batch), random);
  });
  agree(store.mesh().job(), claim);
  step.has_batch = session.has_batch();

  // A read has run the recorded operators, and the step must see the same draws as it did.
  const bool may_draw =
      std::ranges::none_of(session.recordings(), [](const Recording& one) { return one.first_read.has_value(); });
  absl::flat_hash_map<uint64_t, std::shared_ptr<const Graph>> graphs;
  for (Recording& recording : session.recordings()) {
    std::shared_ptr<const Graph>& graph = graphs[recording.graph.structure.value()];
    if (graph == nullptr) {
      graph = store.mesh().job().abort_on_error([&] { return compiler.optimize(recording.graph, may_draw); });
      step.as_recorded[graph.get()] = std::move(recording.graph);
    }
    step.microbatches.push_back({graph, std::move(recording.known), recording.random, std::move(recording.terms),
                                 std::move(recording.pool_weights)});
    if (!step.first_read) step.first_read = recording.first_read;
    if (!step.first_batch_norm) step.first_batch_norm = recording.first_batch_norm;
    step.loss_is_sum |= recording.loss_is_sum;
  }
  return step;
}

NamedTensors record_and_run(ParameterStore& store, StepContext& context, const CallScope& scope, RandomKey random,
                            const std::function<NamedTensors()>& code) {
  Session session(store, context, scope, store.mesh().claim(Call::kRun));
  const Claim claim =
      session.claim_after([&] { session.record({{1, [&] { return StepOutput{.tensors = code()}; }}}, random); });
  if (claim.failure) agree_within(store.mesh().job(), store.mesh().pipeline(), claim);

  const Graph& graph = session.recordings().front().graph;
  const std::vector<at::Tensor> contents = session.read(graph.results(), {});
  auto next = contents.begin();
  NamedTensors outputs;
  for (const auto& [name, value] : graph.outputs) outputs[name] = *next++;
  for (const auto& [buffer, value] : graph.states) context.model->buffers()[buffer].tensor.copy_(*next++);
  return outputs;
}

}  // namespace pipewright
