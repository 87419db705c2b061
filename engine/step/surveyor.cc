#include "engine/step/surveyor.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include <cmath>

#include "engine/parameters/relocation.h"
#include "engine/planning/step_trace.h"
#include "engine/step/plan_request.h"
#include "engine/transport/collectives.h"
#include "partitioner/layout_search.h"
#include "partitioner/survey.h"
#include "proto/config.h"
#include "proto/limits.h"

namespace pipewright {
namespace {

// A microbatch with a tensor of this size keeps any device busy, so a larger one would only take more memory.
constexpr int64_t kAmpleBytes = int64_t{1} << 29;

bool is_ample(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return !node.is_check() && !node.is_view && graph.type(node.result()).bytes() >= kAmpleBytes;
  });
}

template <class Work>
void on_first_rank(Mesh& mesh, Claim claim, Work work) {
  agree_after(mesh.job(), claim, [&] {
    if (mesh.job().rank() == 0) work();
  });
}

class Surveyor {
 public:
  Surveyor(ParameterStore& store, Compiler& compiler, const CallScope& scope, const SurveyRequest& request)
      : store_(store), compiler_(compiler), scope_(scope), request_(request) {}

  std::optional<proto::Trace> run() {
    count_rows();
    if (rows_ == 0) return std::nullopt;
    add_sizes();

    proto::Trace result;
    for (proto::Trace& trace : traces_) {
      trace.MergeFrom(habits_);
      if (result.operators().empty()) {
        result = std::move(trace);
        *result.mutable_settings() = request_.config;
        continue;
      }
      trace.clear_hardware();
      trace.clear_settings();
      *result.add_alternatives() = std::move(trace);
    }
    return result;
  }

 private:
  struct Recorded {
    RecordedStep step;
    StepTotals totals;
  };

  void count_rows() {
    Claim claim = request_.step.claim;
    agree_after(store_.mesh().job(), claim, [&] {
      for (const detail::BoundMicrobatch& microbatch :
           request_.step.bind({1}).value_or(std::vector<detail::BoundMicrobatch>())) {
        rows_ += microbatch.rows;
        is_given_ = microbatch.is_given;
        if (std::ranges::any_of(microbatch.cuts.tensors, [](const auto& cut) { return cut.first.is_meta(); }))
          throw Error(
              "the batch is on the meta device, but its ids, masks and labels shape the step. Make it on the CPU.");
      }
      claim.rows = rows_;
      claim.describe = [this] { return absl::StrCat(rows_, " rows"); };
    });
  }

  // Rows are followed back from a loss. So a step that has only outputs gets their means for one.
  detail::BoundBatch bind_with_loss(detail::Cutting cutting) {
    detail::BoundBatch batch = request_.step.bind(cutting);
    for (detail::BoundMicrobatch& microbatch : batch.value()) {
      microbatch.step = [this, own = std::move(microbatch.step)] {
        StepOutput output = own();
        if (output.loss.defined()) return output;
        has_only_outputs_ = true;
        for (const auto& [name, tensor] : output.tensors) {
          const at::Tensor mean = tensor.to(at::kFloat).mean();
          output.loss = output.loss.defined() ? output.loss + mean : mean;
        }
        return output;
      };
    }
    return batch;
  }

  Recorded record(Slice part, int microbatches, bool as_replica = false) {
    const detail::BindBatch bind = std::bind_front(&Surveyor::bind_with_loss, this);
    const StepRequest request{request_.step.claim, request_.step.random, bind, microbatches, false, {}, part,
                              as_replica};
    StepContext context(store_.tensors(), shapes_, request.claim.call != Call::kEvalStep);
    context.is_for_gpu = request_.config.device() == proto::Config::GPU;
    Recorded recorded{record_step(store_, compiler_, deriver_, context, scope_, request)};
    recorded.totals = total_over_replicas(store_, recorded.step, {});
    return recorded;
  }

  // A step may refuse some sizes, as a batch norm of vectors refuses a single row.
  void add_sizes() {
    constexpr int kMostFailuresInVain = 3;
    std::exception_ptr failure;
    int failures = 0;
    bool has_any = false;
    for (const int64_t size :
         is_given_ ? std::vector{rows_} : sizes_to_survey(request_.config, rows_, request_.ranks)) {
      if (rows_in_part(rows_, size) > proto::kLargestStep) continue;
      const auto parts = static_cast<int>(rows_in_part(rows_, size));
      Recorded recorded;
      failure = failure_of([&] { recorded = record({0, parts}, 1); });
      if (failure) {
        if (!has_any && ++failures == kMostFailuresInVain) break;
        continue;
      }
      add_traces(recorded, parts);
      if (!std::exchange(has_any, true)) probe(recorded, parts);
      const bool may_stop = !request_.config.has_microbatches() && !habits_.depends_on_microbatches();
      if (may_stop && is_ample(*recorded.step.microbatches.front().graph)) break;
    }
    if (failure && !has_any) std::rethrow_exception(failure);
  }

  void add_traces(const Recorded& recorded, int parts) {
    on_first_rank(store_.mesh(), request_.step.claim, [&] {
      const proto::Config resolved = proto::resolve(proto::recording_settings(request_.config), 1);
      const PlanRequest asked =
          plan_request(*store_.tensors(), recorded.step, recorded.totals, request_.optimizers, compiler_);
      for (const int degree : degrees_to_survey(request_.config, request_.ranks)) {
        proto::Trace& trace = traces_.emplace_back(
            trace_of(asked, subject_of(asked, resolved, degree), {resolved, request_.hardware, at::kMeta}));
        if (trace.operators().empty()) throw Error("the step function uses no parameter, so there is nothing to plan.");
        if (is_given_) continue;
        trace.set_batch_rows(rows_);
        trace.set_microbatches(parts);
      }
    });
  }

  // One microbatch cannot show how the loss joins several. So this records two of the smallest size in one pipeline,
  // and then two as replicas would. If the step refuses that, nothing is known to be safe.
  void probe(const Recorded& smallest, int parts) {
    bool over_microbatches = smallest.totals.depends_on_microbatches || will_train_norms(smallest.step);
    bool over_replicas = false;
    const std::exception_ptr failure = failure_of([&] {
      if (parts > 1) {
        const Slice pair(0, parts / 2);
        const auto [step, totals] = record(pair, 2);
        habits_.set_forwards_first(totals.needs_forwards);
        habits_.set_loss_bytes(step.loss.tail ? step.loss.tail->bytes() * pair.count() : 0);
        over_microbatches |= totals.depends_on_microbatches || !totals.warnings.empty();
      }
      const Recorded first = record({0, parts}, 1, /*as_replica=*/true);
      const Recorded last = record({parts - 1, parts}, 1, /*as_replica=*/true);
      over_replicas = !first.totals.warnings.empty() ||
                      !std::ranges::equal(first.step.loss.constants, last.step.loss.constants,
                                          [](double one, double other) { return !std::islessgreater(one, other); });
    });
    // A loss can be put together after the microbatches have run, but outputs cannot.
    if (has_only_outputs_) over_microbatches |= over_replicas || habits_.forwards_first();
    if (request_.step.loss) habits_.set_forwards_first(true);
    habits_.set_depends_on_microbatches(over_microbatches || failure);
    habits_.set_depends_on_replicas(over_replicas);
  }

  // A norm that uses its running statistics now will take them over its rows once the model trains.
  bool will_train_norms(const RecordedStep& step) const {
    return request_.step.claim.call == Call::kEvalStep &&
           std::ranges::any_of(step.as_recorded.begin()->second.nodes,
                               [](const Node& node) { return node.is("batch_norm"); });
  }

  ParameterStore& store_;
  Compiler& compiler_;
  const CallScope& scope_;
  const SurveyRequest& request_;
  ShapeInference shapes_;
  LossDeriver deriver_;
  int64_t rows_ = 0;
  bool is_given_ = false;  // The program has cut the batch itself, so there is one size.
  bool has_only_outputs_ = false;
  std::vector<proto::Trace> traces_;
  proto::Trace habits_;  // This has only what `probe` has found, which holds for all the traces.
};

void keep_parameters_whole(proto::Config& config) {
  proto::Config whole;
  whole.set_tensor_parallel_degree(1);
  whole.set_sharded_data_parallel_degree(1);
  whole.set_shard_optimizer_state(false);
  whole.set_offload_optimizer(false);
  whole.MergeFrom(config);
  config = std::move(whole);
}

}  // namespace

std::optional<proto::Trace> survey(ParameterStore& store, Compiler& compiler, const CallScope& scope,
                                   const SurveyRequest& request) {
  return Surveyor(store, compiler, scope, request).run();
}

void choose_layout(ParameterStore& store, Compiler& compiler, const CallScope& scope, const StepRequest& step,
                   proto::Config config, const Optimizers& optimizers) {
  Mesh& mesh = store.mesh();
  Job& job = mesh.job();
  config.set_device(mesh.config().device());
  config.set_trace_device(mesh.config().trace_device());
  if (!std::ranges::all_of(optimizers, is_elementwise)) keep_parameters_whole(config);
  std::optional<proto::Trace> trace =
      survey(store, compiler, scope, {step, config, mesh.device().hardware(), job.size(), optimizers});
  if (!trace) return;
  if (trace->batch_rows() == 0) config.clear_microbatches();

  on_first_rank(mesh, step.claim, [&] {
    const Option best = rank_layouts(*std::move(trace), config, mesh.device().cluster()).front();
    if (!best.plan)
      throw Error("layout=auto found no layout. The nearest is " + proto::to_settings(best.config) + ": " +
                  best.obstacle);
    config = best.config;
  });
  ABSL_CHECK(config.ParseFromString(
      job.abort_on_error([&] { return broadcast(job.world(), config.SerializeAsString(), 0); })));
  store.lay_out(proto::resolve(config, job.size()));
}

}  // namespace pipewright
