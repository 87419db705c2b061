// What cannot be recorded is an Error on every rank that names it and the remedy, and the next step works.
#include <future>
#include <sstream>

#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// `misuse` gets the output of l1 and returns the input of l2.
std::string refusal(const std::function<at::Tensor(Toy&, const at::Tensor&)>& misuse) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  twins.expect_same_step(toy_batch(8));
  twins.expect_same_update();
  auto& net = static_cast<Toy&>(*twins.spread.module);
  std::string error = error_of([&] {
    twins.model.train_step(toy_batch(8), [&](const Batch& b) {
      net.count += 1;
      return at::cross_entropy_loss(net.through(2, 4, misuse(net, net.through(0, 2, b.at("x")))), b.at("y"));
    });
  });
  twins.expect_same_step(toy_batch(8));
  twins.expect_same_update();
  return error;
}

using Activation = const at::Tensor&;

TEST(Refusal, OfRawAccess) {
  const auto expected = AllOf(HasSubstr("raw access"), HasSubstr("'l1'"), HasSubstr("custom operator"));
  EXPECT_THAT(refusal([](Toy&, Activation h) { return h * h.data_ptr<double>()[0]; }), expected);
  EXPECT_THAT(refusal([](Toy&, Activation h) { return h * *static_cast<const double*>(h.const_data_ptr()); }),
              expected);
  EXPECT_THAT(refusal([](Toy&, Activation h) { return h * h.accessor<double, 2>()[0][0]; }), expected);
  EXPECT_THAT(refusal([](Toy&, Activation h) { return h + std::ssize(c10::str(h)); }), expected);
}

TEST(Refusal, OfHooksThatCannotBePlaced) {
  const auto expected = AllOf(HasSubstr("has a hook"), HasSubstr("'l1'"), HasSubstr("torch::autograd::Function"));
  EXPECT_THAT(refusal([](Toy&, Activation h) {
                h.register_hook([](const at::Tensor& gradient) { return gradient * 2; });
                return h.mul_(2);
              }),
              expected);
  EXPECT_THAT(refusal([](Toy&, Activation h) {
                h.retain_grad();
                return h;
              }),
              expected);
}

TEST(Refusal, OfAutogradInsideTheStep) {
  const auto expected = HasSubstr("backward() or torch::autograd::grad()");
  EXPECT_THAT(refusal([](Toy&, Activation h) {
                h.sum().backward();
                return h;
              }),
              expected);
  EXPECT_THAT(refusal([](Toy&, Activation h) { return torch::autograd::grad({h.square().sum()}, {h})[0]; }), expected);
  EXPECT_THAT(refusal([](Toy& net, Activation h) {
                torch::autograd::grad({h.sum()}, {net.layers[0]->bias}, {}, {}, false, /*allow_unused=*/true);
                return h;
              }),
              expected);
}

TEST(Refusal, OfAnActivationKeptInTheModule) {
  EXPECT_THAT(refusal([](Toy& net, Activation h) { return net.kept = net.kept.defined() ? h + net.kept.detach() : h; }),
              AllOf(HasSubstr("microbatch 1"), HasSubstr("Double[4, 6] from aten::tanh in or after module 'l1'"),
                    HasSubstr("StepOutput::tensors")));

  at::Tensor escaped;
  EXPECT_EQ(refusal([&](Toy& net, Activation h) {
              escaped = h;
              return net.count.item<double>() > 1 ? throw Error("enough") : h;
            }).ends_with("enough"),
            true);
  EXPECT_THAT(error_of([&] { escaped.sum(); }), HasSubstr("an activation of another call of the step function"));
  EXPECT_THROW(escaped.data_ptr(), c10::Error);
}

TEST(Refusal, OfAnActivationOnAnotherThread) {
  EXPECT_THAT(refusal([](Toy&, Activation h) { return std::async(std::launch::async, [&] { return h * 2; }).get(); }),
              HasSubstr("another thread"));
}

TEST(Refusal, OfATensorThatAnActivationWasLeftIn) {
  const at::Tensor scratch = torch::zeros({4, kWidth});
  EXPECT_THAT(refusal([&](Toy&, Activation h) { return h + scratch.copy_(h.detach()); }),
              HasSubstr("register it as a buffer"));
}

TEST(Refusal, OfATrainableTensorFromOutside) {
  const at::Tensor outside = torch::ones({kWidth}, at::requires_grad());
  const auto expected = AllOf(HasSubstr("outside the wrapped module"), HasSubstr("Double[6]"));
  EXPECT_THAT(refusal([&](Toy&, Activation h) { return h * outside; }), expected);
  EXPECT_THAT(refusal([&](Toy&, Activation h) { return h + outside.exp(); }), expected);

  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  Batch batch = toy_batch(8);
  batch["x"].requires_grad_();
  EXPECT_THAT(error_of([&] { twins.model.train_step(batch, twins.spread.loss); }),
              HasSubstr("outside the wrapped module"));
}

TEST(Refusal, OfWritesThatCannotBeFollowed) {
  EXPECT_THAT(refusal([](Toy& net, Activation h) { return h + net.layers[2]->bias.data().clamp_(0, 1); }),
              HasSubstr("parameter 'l2.bias' is written to"));
  EXPECT_THAT(refusal([](Toy& net, Activation h) { return h + net.total.copy_(h[0]); }),
              HasSubstr("buffer 'total' is given a value that requires a gradient"));
  EXPECT_THAT(refusal([](Toy& net, Activation h) {
                net.total.set_data(h[0].detach());
                return h;
              }),
              HasSubstr("set_data replaces a tensor's memory"));
  EXPECT_THAT(refusal([](Toy&, Activation h) { return h.detach().clone().resize_({2, 2}); }), HasSubstr("resize_"));
  EXPECT_THAT(refusal([](Toy& net, Activation h) {
                const at::Tensor copy = h.clone();
                copy.detach().add_(net.layers[2]->bias);
                return copy * 1;
              }),
              HasSubstr("through a detached alias"));
  EXPECT_THAT(refusal([](Toy&, Activation h) { return h.to_sparse(); }), HasSubstr("Keep activations dense"));
}

TEST(Refusal, OfAWrongShapeIsLibTorchsOwnWithItsPlace) {
  EXPECT_THAT(refusal([](Toy&, Activation h) { return h.slice(1, 1); }),
              AllOf(HasSubstr("4x5 and 6x6"), HasSubstr("microbatch 0, in or after module 'l2'")));
}

TEST(Refusal, OfALossThatCannotBeTrainedOn) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  const auto error_with = [&](const std::function<StepOutput(const at::Tensor&)>& change) {
    return error_of(
        [&] { twins.model.train_step(toy_batch(8), [&](const Batch& b) { return change(twins.spread.loss(b)); }); });
  };
  EXPECT_THAT(error_with([](Activation loss) { return StepOutput{loss.expand({2})}; }),
              HasSubstr("the loss is Double[2]"));
  EXPECT_THAT(error_with([](Activation) { return StepOutput{}; }), HasSubstr("returned no loss"));
  EXPECT_THAT(error_with([](Activation loss) { return StepOutput{loss, -1}; }), HasSubstr("weight is -1"));
  EXPECT_THAT(error_with([](Activation loss) { return StepOutput{loss.detach()}; }),
              HasSubstr("depends on no parameter"));
  EXPECT_THAT(error_with([](Activation loss) {
                World::join().barrier();
                return StepOutput{loss};
              }),
              HasSubstr("collective call was made inside a step function"));
  twins.expect_same_step(toy_batch(8));
}

TEST(Refusal, OfAParameterThatLivesOnAnotherRank) {
  Twins twins(toy(toy_loss), one_layer_each("microbatches=2"));
  twins.expect_same_step(toy_batch(8));
  const at::Tensor first = twins.spread.module->named_parameters()["l0.weight"];
  const bool here = World::join().rank() == 0;
  EXPECT_EQ(twins.model.local_parameters().contains("l0.weight"), here);
  EXPECT_THAT(error_of([&] { first.sum(); }), HasSubstr(here ? "no error" : "parameter 'l0.weight' lives on rank 0"));
  if (!here) {
    EXPECT_THROW(first.data_ptr(), c10::Error);
  }
}

TEST(Refusal, OfMorePartitionsThanTheModelCanFill) {
  Twins twins(toy([](Toy& net, const Batch& b) { return net.layer(0, b.at("x")).mean(); }), pipeline("microbatches=4"));
  EXPECT_THAT(error_of([&] { twins.expect_same_step(toy_batch(8)); }),
              HasSubstr(World::join().size() > 1 ? "partitions" : "no error"));
  twins.expect_same_state();
}

TEST(Refusal, OfNewMemoryForABuffer) {
  EXPECT_THAT(refusal([](Toy& net, Activation h) { return net.count.set_data(net.count + 1), h; }),
              HasSubstr("set_data replaces the memory of buffer 'count'"));
  EXPECT_THAT(refusal([](Toy& net, Activation h) { return net.total.resize_({8}), h; }), HasSubstr("buffer 'total'"));
}

TEST(Refusal, LeavesABufferInTheShapeThatItHad) {
  EXPECT_THAT(refusal([](Toy& net, Activation) -> at::Tensor {
                net.total.unsqueeze_(0).fill_(1);
                throw std::runtime_error("second thoughts");
              }),
              HasSubstr("second thoughts"));
}

}  // namespace
}  // namespace pipewright::testing
