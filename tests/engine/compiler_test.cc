// The cache of graphs and executables: what it keeps, and that it never serves a stale one.
#include "engine/runtime/compiler.h"

#include "engine/step/agreed_model.h"
#include "tests/engine/toy.h"
#include "tests/tracer/tracer.h"

namespace pipewright::testing {
namespace {

TEST(Compiler, ReusesTheExecutableOfARecentStructureAndForgetsOldOnes) {
  torch::nn::Linear net(2, 2);
  const auto job = job_of(World::join());
  Mesh mesh(job, agree_on_model(*job, net.get(), parse_config("partitions=1,ddp=true").message()).resolved);
  Compiler compiler(mesh);
  Tracer tracer(*net);
  const auto executable_for = [&](int64_t rows) {
    const Recording recording = tracer.record([&] { return net(at::rand({rows, 2})).mean(); });
    Microbatch microbatch{compiler.optimize(recording.graph, true)};
    compiler.place({&microbatch, 1}, Placement::unplanned(1, 2));
    return microbatch.executable;
  };
  const std::weak_ptr<const Executable> first = executable_for(1);
  EXPECT_NE(executable_for(2), first.lock());
  EXPECT_EQ(executable_for(1), first.lock());
  for (int64_t rows = 2; rows < 100; ++rows) executable_for(rows);
  EXPECT_TRUE(first.expired());
}

TEST(Compiler, FollowsAStepFunctionThatChangesAndChangesBack) {
  double factor = 1;
  bool skips = false;
  const auto loss = [&](Toy& net, const Batch& b) {
    const at::Tensor x = net.layer(1, net.layer(0, b.at("x")) * factor);
    return at::cross_entropy_loss(net.layer(3, skips ? x : net.layer(2, x)), b.at("y"));
  };
  Twins twins(toy(loss), one_layer_each("microbatches=2"));
  for (int step = 0; step < 8; ++step) {
    factor = 1 + step % 2;
    skips = step / 2 % 2 == 1;
    twins.expect_same_step(toy_batch(6));
    twins.expect_same_update();
  }
}

}  // namespace
}  // namespace pipewright::testing
