#include "tests/engine/toy.h"

#include <absl/strings/str_cat.h>

namespace pipewright::testing {

Toy::Toy()
    : total(register_buffer("total", torch::zeros({kWidth}))), count(register_buffer("count", torch::zeros({}))) {
  for (int i = 0; i < 4; ++i)
    layers.push_back(register_module(absl::StrCat("l", i), torch::nn::Linear(kWidth, kWidth)));
}

at::Tensor Toy::through(int begin, int end, at::Tensor x) {
  for (int i = begin; i < end; ++i) x = layer(i, x).tanh();
  return x;
}

std::function<Subject()> toy(ToyLoss loss) {
  return [loss = std::move(loss)]() -> Subject {
    auto net = std::make_shared<Toy>();
    return {net, [net, loss](const Batch& batch) { return loss(*net, batch); }};
  };
}

at::Tensor toy_loss(Toy& net, const Batch& batch) {
  return at::cross_entropy_loss(net.through(0, 4, batch.at("x")), batch.at("y"));
}

Batch toy_batch(int64_t rows, int seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  return {{"x", at::randn({rows, kWidth}, generator)}, {"y", at::randint(kWidth, {rows}, generator, at::kLong)}};
}

std::string one_layer_each(const std::string& more) {
  std::string config = pipeline(more + ",auto_partition=false");
  for (int i = 0; i < 4; ++i) absl::StrAppend(&config, ",assign=l", i, ":", i * World::join().size() / 4);
  return config;
}

void expect_trains_as_plain(const ToyLoss& loss, const std::string& config) {
  std::vector<std::string> configs = layouts(config);
  configs.push_back(one_layer_each(config));
  for (const std::string& layout : configs) {
    SCOPED_TRACE(layout);
    Twins twins(toy(loss), layout);
    for (int step = 0; step < 2; ++step) {
      twins.expect_same_step(toy_batch(8, step));
      twins.expect_same_update();
    }
  }
}

}  // namespace pipewright::testing
