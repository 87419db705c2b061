// What only a GPU has. These run on a real one or on the simulated one, as the equality and property tests do.
#include <absl/strings/str_cat.h>

#include "engine/device/accelerator.h"
#include "engine/planning/planning.h"
#include "engine/runtime/executor.h"
#include "engine/step/agreed_model.h"
#include "engine/step/recorded_step.h"
#include "kernels/gpu/launcher.h"
#include "kernels/gpu_checks.h"
#include "kernels/rows/launch.h"
#include "models/gpt2.h"
#include "models/token_loss.h"
#include "partitioner/expectations.h"
#include "tests/engine/gpu_fixture.h"
#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
namespace gpu = kernels::gpu;

// Counts the row programs that run, and can spoil their masks or refuse to compile them.
struct Spy {
  enum class Fault : uint8_t { kNone, kWrongSeed, kNoCompiler };

  explicit Spy(at::Device device, Fault given = Fault::kNone) : device(device) {
    real = gpu::set_launcher(device.type(), {});
    gpu::set_launcher(device.type(), {real.kernel, launch});
    fault = given;
    programs = 0;
  }
  ~Spy() { gpu::set_launcher(device.type(), real); }

  static std::optional<std::string> launch(const kernels::rows::Launch& launch, c10::Device device) {
    ++programs;
    if (fault == Fault::kNoCompiler) return "no compiler";
    kernels::rows::Launch changed = launch;
    const std::vector<uint64_t> zeros(launch.seeds.size());
    if (fault == Fault::kWrongSeed) changed.seeds = zeros;
    return real.program(changed, device);
  }

  at::Device device;
  static inline gpu::Launcher real;
  static inline Fault fault = Fault::kNone;
  static inline int programs = 0;
};

// A post-norm block with a gate, a bias of its own and a head.
at::Tensor fusable_loss(Toy& net, const Batch& b, double dropout) {
  const at::Tensor x = net.layer(0, b.at("x"));
  const at::Tensor gated = at::silu(net.layer(1, x)) * at::gelu(x.sin() + net.layers[2]->bias);
  const at::Tensor normed =
      at::layer_norm(x + at::dropout(gated, dropout, true), {kWidth}, net.layers[0]->bias, net.layers[1]->bias);
  return at::cross_entropy_loss(net.layer(3, at::dropout(net.layer(2, normed), dropout, true) + x), b.at("y"));
}

TEST_F(Gpu, KernelsEqualTheUnfusedOperatorsAndTheCheckCanFail) {
  EXPECT_THAT(kernels::check_gpu_kernels(device_), IsEmpty());
  const Spy spy(device_, Spy::Fault::kWrongSeed);
  EXPECT_THAT(kernels::check_gpu_kernels(device_),
              ::testing::ElementsAre(::testing::Pair("row_programs", HasSubstr("is off by"))));
}

TEST_F(Gpu, AProgramThatFailsToCompileRunsUnfusedWithTheSameMasksAndSaysSoOnce) {
  const Warnings warnings;
  std::vector<NamedTensors> gradients;
  for (const Spy::Fault fault : {Spy::Fault::kNone, Spy::Fault::kNoCompiler}) {
    Twins twins(toy([](Toy& net, const Batch& b) { return fusable_loss(net, b, 0.3); }),
                pipeline("microbatches=2,seed=1"));
    const Spy spy(device_, fault);
    twins.model.train_step(toy_batch(8), twins.spread.loss);
    gradients.push_back(twins.model.gather_gradients());
  }
  EXPECT_EQ(difference(gradients[0], gradients[1], 1e-5), "");
  EXPECT_EQ(warnings.count("failed to compile, so its operators run one by one, which is slower: no compiler"), 1);
}

TEST_F(Gpu, RewritesGiveThePlainGradientsAndTheSameMasksInEveryLayout) {
  for (const std::string& config : layouts("microbatches=2")) {
    Twins twins(toy([](Toy& net, const Batch& b) { return fusable_loss(net, b, 0); }), config);
    twins.model.train_step(slice_batch(toy_batch(8), twins.model.replica_slice()), twins.spread.loss);
    twins.plain.loss(toy_batch(8)).backward();
    EXPECT_EQ(difference(twins.model.gather_gradients(), gradients_of(*twins.plain.module), 1e-5), "");
  }

  std::vector<NamedTensors> gradients;
  for (const std::string& config :
       {pipeline("microbatches=2,seed=1"), one_layer_each("microbatches=2,seed=1,recompute=always")}) {
    Twins twins(toy([](Toy& net, const Batch& b) { return fusable_loss(net, b, 0.3); }), config);
    const Spy spy(device_);
    twins.model.train_step(toy_batch(8), twins.spread.loss);
    twins.model.clip_grad_norm(1e9);
    gradients.push_back(twins.model.gather_gradients());
    // Rank 0 has tried them all.
    if (World::join().rank() == 0) {
      EXPECT_GE(Spy::programs, 4);
    }
  }
  EXPECT_EQ(difference(gradients[0], gradients[1], 1e-6), "");
}

TEST_F(Gpu, TheProgramSeesTheCpuAndEachRankHoldsItsOwnOnTheDevice) {
  const SharedFolder folder;
  for (const char* more : {"trace_device=cpu", "trace_device=gpu,trace_execution_times=true"}) {
    Twins twins(toy([](Toy& net, const Batch& b) {
                  const at::Tensor h =
                      net.through(0, 4, b.at("x") + at::ones({kWidth}, net.layers[3]->weight.options()));
                  EXPECT_TRUE(h.is_cpu() && net.layers[0]->weight.is_cpu());
                  net.total.add_(h.detach().sum(0));
                  return h.to(at::kCPU, at::kDouble).square().mean();
                }),
                pipeline(absl::StrCat("microbatches=2,report_dir=", (folder / "").string(), ",", more)));
    for (int step = 0; step < 2; ++step) {
      const StepResult result = twins.model.train_step(
          toy_batch(8), [&](const Batch& b) { return StepOutput{twins.spread.loss(b), {}, {{"x", b.at("x")}}}; });
      EXPECT_NEAR(result.loss(), twins.plain.loss(toy_batch(8)).item<double>(), 1e-6);
      EXPECT_TRUE(result.concat("x").equal(toy_batch(8).at("x")));
    }
    for (const auto& [name, tensor] : twins.model.local_parameters()) EXPECT_EQ(tensor.device(), device_) << name;
    EXPECT_EQ(difference(twins.model.gather_state(), state_of(*twins.plain.module), 1e-5), "");
  }
}

// Runs the forwards of two looped stages a rank, on microbatches of different sizes, after `spoil` has had its way with
// rank 0's actions.
std::string error_with(const std::function<void(std::vector<Action>&)>& spoil) {
  const auto net = std::make_shared<Toy>();
  const CallScope scope;
  const auto job = job_of(World::join());
  const AgreedModel agreed =
      agree_on_model(*job, net.get(),
                     parse_config("microbatches=2,pipeline=interleaved,virtual_stages=2,timeout_seconds=3").message());
  Mesh mesh(job, agreed.resolved);
  ParameterStore store(mesh, net, agreed.tensors);
  Compiler compiler(mesh);
  ShapeInference shapes;
  StepContext context(store.tensors(), shapes, /*training=*/false);
  auto loss = [&](const Batch& b) { return toy_loss(*net, b); };
  const Batch batch = toy_batch(5);
  LossDeriver deriver;
  RecordedStep step =
      record_step(store, compiler, deriver, context, scope,
                  {mesh.claim(Call::kEvalStep), {}, detail::binder(batch, loss), mesh.config().microbatches()});
  store.adopt(agree_on_plan(store, {*store.tensors(), step.microbatches, step.as_recorded, 2, {}}, Call::kEvalStep, 0),
              {});
  compiler.place(step.microbatches, store.placement());

  std::vector<Action> actions =
      make_schedule(store.plan().value(), links_of(step.microbatches), 2, false).ranks[mesh.partition()];
  const auto run = [&] {
    BatchResults results{.outputs = {{}, {}}};
    execute(store.pipeline_rank(), mesh.job(), actions, step.microbatches, nullptr, results, nullptr);
    agree(mesh.job(), mesh.claim(Call::kEvalStep));
  };
  EXPECT_EQ(error_of(run), "no error");
  if (mesh.partition() == 0) spoil(actions);
  return error_of(run);
}

// Each ends the job, so each is launched on its own, on two ranks.
TEST(Misordered, AReceiveBeforeTheSendThatItNeedsIsADeadlock) {
  const auto receive_first = [](std::vector<Action>& actions) {
    std::ranges::stable_partition(actions, &Action::is_receive);
  };
  EXPECT_THAT(error_with(receive_first), HasSubstr("waited too long"));
}

TEST(Misordered, TwoReceivesThatChangePlacesGetTheWrongMessages) {
  const auto swap_receives = [](std::vector<Action>& actions) {
    const auto first = std::ranges::find_if(actions, &Action::is_receive);
    std::swap(*first, *std::find_if(first + 1, actions.end(), std::mem_fn(&Action::is_receive)));
  };
  EXPECT_THAT(error_with(swap_receives), HasSubstr("a swapped message"));
}

}  // namespace
}  // namespace pipewright::testing
