// The habits of programs that were written for one GPU, and what a step costs the host.
#include <absl/strings/str_cat.h>

#include "models/gpt2.h"
#include "models/token_loss.h"
#include "tensors/modes.h"
#include "tests/engine/gpu_fixture.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;

std::function<Subject()> toy_on(at::Device device, const ToyLoss& loss) {
  return [=] {
    Subject subject = toy(loss)();
    subject.module->to(device);
    return subject;
  };
}

template <class Named>
Named moved(Named tensors, at::Device device) {
  for (auto& [name, tensor] : tensors) tensor = tensor.to(device, tensor.scalar_type(), /*non_blocking=*/true);
  return tensors;
}

// Two steps with updates, against the plain model on the device.
void expect_as_on_one_gpu(at::Device device, const ToyLoss& loss, const std::string& config, bool moves_batch,
                          double tolerance = 1e-5) {
  SCOPED_TRACE(config);
  Twins twins(toy_on(device, loss), config);
  torch::optim::SGD spread(twins.spread.module->parameters(), 0.1);
  torch::optim::SGD plain(twins.plain.module->parameters(), 0.1);
  for (int step = 0; step < 2; ++step) {
    const Batch batch = moved(toy_batch(8, step), moves_batch ? device : at::kCPU);
    const StepResult result =
        twins.model.train_step(slice_batch(batch, twins.model.replica_slice()), twins.spread.loss);
    const at::Tensor expected = twins.plain.loss(batch);
    {
      const ModeGuard without_autocast(true);
      expected.backward();
    }
    EXPECT_NEAR(result.loss(), expected.item<double>(), tolerance);
    EXPECT_EQ(difference(twins.model.gather_gradients(), moved(gradients_of(*twins.plain.module), at::kCPU), tolerance),
              "");
    twins.model.update(spread);
    plain.step();
    plain.zero_grad();
  }
}

TEST_F(Gpu, AProgramThatPutsItsModuleThereSeesIt) {
  const at::Tensor from_outside = at::linspace(1, 2, kWidth).to(device_);
  const ToyLoss loss = [&](Toy& net, const Batch& b) {
    const Batch batch = moved(b, device_);
    const at::Tensor x = batch.at("x") + at::ones({kWidth}, device_) * from_outside.sqrt() + net.total;
    const at::Tensor h = net.through(0, 2, x * from_outside);
    const at::Tensor keep = at::arange(kWidth, h.options()).gt(0).to(h.device());
    const at::Tensor around = h.cpu().sin();
    for (const at::Tensor& tensor : {x, h, keep, h.data(), net.layers[3]->weight, net.total, around.type_as(h)})
      EXPECT_EQ(tensor.device(), device_);
    EXPECT_TRUE(around.is_cpu() && keep.cpu().is_cpu() && at::zeros({1}).is_cpu());
    EXPECT_EQ(keep.sum().item<int64_t>(), kWidth - 1);
    EXPECT_EQ(keep.to(at::kInt).histc(2, 0, 1)[0].item<int>(), 1);
    at::Tensor gathered = at::zeros_like(x);
    gathered.narrow(1, 0, 3).copy_(h.narrow(1, 1, 3));
    return at::cross_entropy_loss(net.through(2, 4, around.to(device_) * keep + gathered) * from_outside,
                                  batch.at("y"));
  };
  for (const bool moves_batch : {false, true}) {
    for (const std::string& config : layouts("microbatches=2"))
      expect_as_on_one_gpu(device_, loss, config, moves_batch);
    expect_as_on_one_gpu(device_, loss, one_layer_each("microbatches=4,static_mode=true"), moves_batch);
  }
}

TEST_F(Gpu, ItsAutocastWorksInsideAStepAndAroundIt) {
  const ToyLoss with_region = [&](Toy& net, const Batch& b) {
    at::Tensor h = net.through(0, 2, b.at("x"));
    EXPECT_EQ(h.scalar_type(), at::kBFloat16);
    {
      const AutocastGuard off(h.device().type(), std::nullopt);
      h = net.layer(2, h.to(at::kFloat));
      EXPECT_EQ(h.scalar_type(), at::kFloat);
    }
    return at::nll_loss(net.layer(3, h).log_softmax(1), b.at("y"));
  };
  const ToyLoss inside = [&](Toy& net, const Batch& b) {
    const AutocastGuard on(device_.type(), at::kBFloat16);
    return with_region(net, b);
  };
  // With one microbatch, and no kernel that sums in fp32, even the rounding is the same.
  const std::string config = one_layer_each("microbatches=1,rewrites=false");
  expect_as_on_one_gpu(device_, inside, config, true);
  const AutocastGuard around(device_.type(), at::kBFloat16);
  expect_as_on_one_gpu(device_, with_region, config, true);
}

TEST_F(Gpu, BuffersOutputsAndWhatAStepKeepsAreReallyThereBetweenSteps) {
  Twins twins(toy_on(device_, toy_loss), one_layer_each("microbatches=2"));
  Toy& net = *twins.spread.module->as<Toy>();
  const at::Tensor alias = net.total.data();
  const Batch batch = moved(toy_batch(8), device_);
  const auto step = [&](const Batch& b) {
    if (!net.kept.defined()) net.kept = at::arange(kWidth, at::device(device_).dtype(at::kFloat));
    const at::Tensor h = net.through(0, 4, b.at("x") * net.kept.narrow(0, 0, kWidth));
    net.count.add_(1);
    net.total.add_(h.detach().sum(0));
    return StepOutput{h.mean(), {}, {{"h", h}, {"on host", h.cpu()}}};
  };
  for (int steps = 1; steps <= 3; ++steps) {
    alias.fill_(steps);
    const StepResult result = twins.model.train_step(batch, step);
    EXPECT_EQ(result.concat("h").device(), device_);
    EXPECT_TRUE(result.concat("on host").is_cpu());
    EXPECT_TRUE(alias.allclose(result.concat("h").sum(0) + steps, 1e-5, 1e-5));
    EXPECT_EQ(net.count.storage().device(), device_);
    EXPECT_EQ(net.count.item<double>(), 2 * steps);
    if (steps > 1) {
      EXPECT_EQ(net.kept.sum().item<double>(), 15);
    }
  }
  EXPECT_TRUE(twins.model.gather_state().at("total").equal(alias.cpu()));
}

TEST_F(Gpu, GenerationWithACacheWorksBeforeAndAfterThePlan) {
  Twins twins(toy_on(device_, toy_loss), one_layer_each("microbatches=2"));
  const auto generate = [&](const Subject& subject) {
    Toy& net = *subject.module->as<Toy>();
    const at::NoGradGuard no_grad;
    at::Tensor cache = at::ones({1, kWidth}, device_);
    at::Tensor tokens = at::zeros({0}, at::device(device_).dtype(at::kLong));
    while (tokens.size(0) < 5) {
      const at::Tensor token = net.through(0, 4, cache.sum(0)).argmax();
      cache = at::cat({cache, net.layers[0]->weight[token.item<int64_t>()].unsqueeze(0)});
      tokens = at::cat({tokens, token.unsqueeze(0)});
    }
    return tokens;
  };
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(twins.model.run([&] { return NamedTensors{{"", generate(twins.spread)}}; })
                    .at("")
                    .equal(generate(twins.plain)));
    twins.model.prepare(toy_batch(8), twins.spread.loss);
  }
}

TEST_F(Gpu, AModuleThereIsRefusedUnderDeviceCpu) {
  EXPECT_THAT(error_of([&] { const Twins twins(toy_on(device_, toy_loss), pipeline("device=cpu")); }),
              HasSubstr("device=cpu, but the module is on a GPU"));
}

TEST_F(Gpu, AStepCastsEachWeightOnceAndWaitsOnceAndStartsAfterOneRecording) {
  if (!can_count()) GTEST_SKIP();
  for (const std::string& config : layouts("microbatches=4,bf16=true,static_mode=true")) {
    SCOPED_TRACE(config);
    models::Gpt2 net(models::Gpt2Options{37, 8, 16, 4, 2, 0.1});
    net->to(device_, at::kBFloat16);
    torch::optim::AdamW optimizer(net->parameters());
    DistributedModel model(World::join(), net.ptr(), parse_config(config));
    const Warnings warnings;
    int recordings = 0;
    const auto step = [&] {
      model.train_step(at::arange(32, at::kLong).view({4, 8}), [&](const at::Tensor& on_host) {
        ++recordings;
        const at::Tensor ids = on_host.to(device_);
        return models::token_loss(net(ids), ids);
      });
      model.clip_grad_norm(1e-3);
      model.update(optimizer);
    };
    const auto casts = [&] {
      std::vector<int64_t> counts;
      for (const auto& [name, weight] : model.local_parameters())
        counts.push_back(casts_on_simulated_gpu(weight.storage().data()));
      return counts;
    };
    for (int i = 0; i < 2; ++i) step();
    const int64_t waits = waits_for_simulated_gpu();
    std::vector<int64_t> expected = casts();
    for (int64_t& count : expected) ++count;
    recordings = 0;
    step();
    EXPECT_EQ(waits_for_simulated_gpu() - waits, 1);
    EXPECT_EQ(casts(), expected);
    EXPECT_EQ(recordings, 1) << warnings.first("static_mode");
  }
}

TEST_F(Gpu, ClippingNoticesAnyChangeOfAGradientSinceTheStep) {
  Twins twins(toy(toy_loss), one_layer_each("microbatches=2"));
  torch::optim::SGD optimizer(twins.spread.module->parameters(), 0);
  double first = 0;
  for (const double factor : {1, 1, 3}) {
    twins.model.train_step(toy_batch(8), twins.spread.loss);
    for (const auto& [name, weight] : twins.model.local_parameters()) {
      if (factor != 1) weight.grad().data().mul_(factor);
    }
    const double norm = twins.model.clip_grad_norm(1e9);
    EXPECT_NEAR(norm, factor * (first = first == 0 ? norm : first), 1e-5);
    twins.model.update(optimizer);
  }

  twins.model.train_step(toy_batch(8), twins.spread.loss);
  twins.model.clip_grad_norm(1e9);
  twins.spread.module->as<Toy>()->layers[3]->weight.requires_grad_(false);
  twins.model.train_step(toy_batch(8), twins.spread.loss);
  const double with_frozen_gradient = twins.model.clip_grad_norm(1e9);
  EXPECT_NEAR(with_frozen_gradient, twins.model.clip_grad_norm(1e9), 1e-5);
}

TEST_F(Gpu, AMaskThatEveryLayerTakesIsSentOnceUnlessItChanges) {
  constexpr int64_t kLength = 1 << 13;
  for (const bool changes : {false, true}) {
    const ToyLoss loss = [&](Toy& net, const Batch& b) {
      const at::Tensor mask = at::ones({kLength, kWidth}).tril();
      at::Tensor h = b.at("x");
      for (int layer = 0; layer < 4; ++layer) {
        // Neither an operator nor a version counter sees this write.
        if (changes) mask.data_ptr<float>()[1] = static_cast<float>(1000 * layer);
        h = (net.layer(layer, h).unsqueeze(1) * mask.narrow(0, 0, kLength)).mean(1);
      }
      return at::cross_entropy_loss(h, b.at("y"));
    };
    Twins twins(toy(loss), "ddp=true");
    twins.model.prepare(toy_batch(2), twins.spread.loss);
    const int64_t before = bytes_sent_to_simulated_gpu();
    EXPECT_NEAR(twins.model.train_step(toy_batch(2), twins.spread.loss).loss(),
                twins.plain.loss(toy_batch(2)).item<double>(), 1e-4);
    if (can_count()) {
      EXPECT_EQ((bytes_sent_to_simulated_gpu() - before) / (kLength * kWidth * 4), changes ? 4 : 1);
    }
  }
}

}  // namespace
}  // namespace pipewright::testing
