// Hooks see the gradients that one process's would, and what the program keeps of a step is real after it.
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

at::Tensor clipped(const at::Tensor& gradient) { return gradient.clamp(-0.002, 0.002); }

TEST(Hooks, OnAnActivationApplyToAllItsUsesInTheirOrder) {
  expect_trains_as_plain([](Toy& net, const Batch& batch) {
    const at::Tensor h = net.through(0, 2, batch.at("x"));
    const at::Tensor logits = net.through(2, 4, h) + h;
    h.register_hook(clipped);
    h.register_hook([](const at::Tensor& gradient) { return gradient * -3; });
    return at::cross_entropy_loss(logits, batch.at("y"));
  });
}

TEST(Hooks, OnAParameterSeeTheWholeBatchsGradient) {
  for (const std::string& config : layouts("microbatches=3")) {
    Twins twins(toy(toy_loss), config);
    for (const Subject* subject : {&twins.plain, &twins.spread}) {
      for (const at::Tensor& parameter : subject->module->parameters())
        parameter.register_hook([](const at::Tensor& gradient) { return gradient / gradient.norm(); });
    }
    // The second step adds to the gradients of the first, which its hooks must not see.
    twins.expect_same_step(toy_batch(8));
    twins.expect_same_step(toy_batch(8, 1));
  }
}

TEST(KeptActivations, CarryStateFromStepToStep) {
  const auto recurrent = [](Toy& net, const Batch& batch) {
    const at::Tensor h = net.through(0, 2, net.kept.defined() ? batch.at("x") + net.kept : batch.at("x"));
    net.kept = h.detach();
    return at::cross_entropy_loss(net.through(2, 4, h), batch.at("y"));
  };
  for (const std::string& config : layouts("microbatches=1")) {
    Twins twins(toy(recurrent), config);
    for (int step = 0; step < 3; ++step) {
      twins.expect_same_step(toy_batch(8, step));
      twins.expect_same_update();
    }
  }
}

}  // namespace
}  // namespace pipewright::testing
