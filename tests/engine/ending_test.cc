// Failures while tensors are on their way. Each ends the job, so each test is launched on its own.
#include <cstdlib>
#include <thread>

#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::function<void()> in_kernel;
at::Tensor trouble(const at::Tensor& x) {
  if (x.is_cpu() && in_kernel) std::exchange(in_kernel, nullptr)();
  return x.clone();
}
TORCH_LIBRARY(ending_test, library) { library.def("trouble", &trouble); }

// The error of a second step, in which rank 1 runs `fault` inside an operator.
std::string error_after(const std::function<void()>& fault, const std::string& config) {
  const auto loss = [](Toy& net, const Batch& b) {
    const auto op = c10::Dispatcher::singleton()
                        .findSchemaOrThrow("ending_test::trouble", "")
                        .typed<at::Tensor(const at::Tensor&)>();
    return at::cross_entropy_loss(op.call(net.through(0, 4, b.at("x"))), b.at("y"));
  };
  Twins twins(toy(loss), "ddp=true,partitions=2,microbatches=4," + config);
  twins.expect_same_step(toy_batch(8));
  if (World::join().rank() == 1) in_kernel = fault;
  std::string error = error_of([&] { twins.expect_same_step(toy_batch(8)); });
  EXPECT_EQ(error_of([] { World::join().barrier(); }), error);
  return error;
}

TEST(Ending, AFailingOperatorReachesEveryRankWithItsPlace) {
  EXPECT_THAT(error_after([] { throw std::runtime_error("out of luck"); }, "timeout_seconds=60"),
              AllOf(HasSubstr("rank 1: in the forward of microbatch 0"), HasSubstr("'l3'"), HasSubstr("out of luck")));
}

TEST(Ending, ARankThatExitsIsNoticed) {
  EXPECT_THAT(error_after([] { std::_Exit(0); }, "timeout_seconds=60"), HasSubstr("rank 1: it has exited"));
}

TEST(Ending, ARankThatIsStuckRunsIntoTheTimeout) {
  EXPECT_THAT(error_after([] { std::this_thread::sleep_for(std::chrono::seconds(5)); }, "timeout_seconds=3"),
              AllOf(HasSubstr("rank 1: it is alive"), HasSubstr("waited too long"), HasSubstr("timeout_seconds")));
}

TEST(Ending, ActivationsThatTurnOutEqualAreReported) {
  const auto loss = [](Toy& net, const Batch& b) {
    const at::Tensor h = net.through(0, 4, b.at("x"));
    return at::equal(h, h * 1) ? h.sum() : h.mean();
  };
  Twins twins(toy(loss), pipeline("microbatches=2,timeout_seconds=60"));
  EXPECT_THAT(error_of([&] { twins.model.train_step(toy_batch(8), twins.spread.loss); }),
              HasSubstr("turned out equal"));
}

}  // namespace
}  // namespace pipewright::testing
