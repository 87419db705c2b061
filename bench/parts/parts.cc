// The parts of a step that are Pipewright's own, each alone in one process.
#include <benchmark/benchmark.h>

#include <bit>

#include "engine/memory/allocator.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/planning/trace.h"
#include "models/gpt2.h"
#include "models/token_loss.h"
#include "partitioner/expectations.h"
#include "partitioner/planner.h"
#include "partitioner/prices.h"
#include "pipewright/deferred.h"
#include "proto/config.h"
#include "proto/profiles.h"
#include "tracer/recorder.h"

namespace pipewright {
namespace {

// One microbatch of a GPT-2 like the race's `deep`.
class Microbatch {
 public:
  Microbatch(int64_t layers, int64_t width)
      : net_(deferred([&] { return models::Gpt2(models::Gpt2Options{256, 4096, width, layers, 4, 0.1}); })),
        model_(std::make_shared<ModelTensors>(*net_)) {}

  Recording record(int64_t length) {
    const at::Tensor ids = at::zeros({4, length}, at::kLong);
    StepContext context(model_, shapes_, /*training=*/true);
    Recording recording;
    pipewright::record({4, [&] { return StepOutput{models::token_loss(net_(ids), ids)}; }}, context, nullptr,
                       recording);
    return recording;
  }

  proto::Trace trace(int64_t length) {
    const Graph graph = record(length).graph;
    proto::Trace trace = make_trace(graph, *model_, std::bind_front(counted_costs, std::cref(graph)));
    price(trace, proto::nominal_core());
    return trace;
  }

 private:
  models::Gpt2 net_;
  std::shared_ptr<ModelTensors> model_;
  ShapeInference shapes_;
};

void record(benchmark::State& state, bool new_lengths) {
  Microbatch microbatch(state.range(0), 128);
  const size_t operators = microbatch.record(64).graph.nodes.size();
  int64_t step = 0;
  while (state.KeepRunning()) benchmark::DoNotOptimize(microbatch.record(new_lengths ? 2 + step++ % 4000 : 64));
  state.counters["operators"] = static_cast<double>(operators);
}
BENCHMARK_CAPTURE(record, same_length, false)->ArgName("layers")->Arg(12)->Arg(120)->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(record, new_length, true)->ArgName("layers")->Arg(12)->Unit(benchmark::kMillisecond);

void plan(benchmark::State& state) {
  const auto partitions = static_cast<int>(state.range(1));
  const proto::Trace trace = Microbatch(state.range(0), 16).trace(1024);
  proto::Config config;
  config.set_microbatches(4 * partitions);
  config = proto::resolve(config, partitions);
  while (state.KeepRunning()) benchmark::DoNotOptimize(make_plan(trace, config, {partitions}));
  state.counters["operators"] = trace.operators_size();
}
BENCHMARK(plan)->ArgNames({"layers", "partitions"})->Args({12, 2})->Args({4000, 64})->Unit(benchmark::kMillisecond);

// From 16 ranks up, a simulated action is charged more effort, so the search tries fewer. This gives the expected step
// under that rule, over the step that a search finds with the whole number of tries.
void plan_effort(benchmark::State& state) {
  const auto partitions = static_cast<int>(state.range(0));
  const proto::Trace trace = Microbatch(state.range(1), 512).trace(1024);
  proto::Config config;
  config.set_microbatches(4 * partitions);
  config = proto::resolve(config, partitions);
  const auto step_after = [&](double effort) { return step_seconds(make_plan(trace, config, {partitions}, effort)); };
  double usual = 0;
  while (state.KeepRunning()) usual = step_after(1);
  state.counters["over_uncut"] = usual / step_after(std::bit_width(static_cast<unsigned>(partitions)) - 3);
}
BENCHMARK(plan_effort)
    ->ArgNames({"partitions", "layers"})
    ->ArgsProduct({{16, 32, 64}, {126}})
    ->Unit(benchmark::kSecond);

void adamw(benchmark::State& state, bool fused) {
  const at::Tensor weights = at::zeros({1 << 24}, at::requires_grad());
  weights.mutable_grad() = at::ones_like(weights);
  torch::optim::AdamW optimizer(std::vector{weights});
  optimizer.step();
  while (state.KeepRunning()) fused ? step_optimizer(optimizer) : void(optimizer.step());
}
BENCHMARK_CAPTURE(adamw, stock, false)->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(adamw, fused, true)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace pipewright

int main(int argc, char** argv) {
  at::set_num_threads(1);
  pipewright::install_allocator();
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
