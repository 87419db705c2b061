// The manual's C++, in a program that test_docs.py runs. That test also holds the pages to these lines.
#include <pipewright/pipewright.h>

#include <iostream>
#include <string>
#include <vector>

#include "models/gpt2.h"
#include "models/token_loss.h"

namespace {

using pw::models::Gpt2;

struct Batch {
  at::Tensor ids, labels;          // [batch, seq]
  at::Tensor hidden;               // [layers, batch, width]
  std::vector<std::string> names;  // one for each row
  float temperature;               // the same for every microbatch

  Batch slice(const pw::Slice& s) const { return {s(ids), s(labels), s(hidden, 1), s.rows(names), temperature}; }
};

Batch batch_of(int step) {
  const at::Tensor ids = at::full({4, 8}, step % 11, at::kLong);
  return {ids, ids, at::zeros({2, 4, 8}), {"a", "b", "c", "d"}, 1};
}

void read_configs() {
  pw::Config config = pw::parse_config("partitions=4,ddp=true,microbatches=16");
  pw::Config saved = pw::load_config("job.json");
  config.set("pipeline", "simple");
  std::cout << config.to_string() << '\n' << saved.to_string() << '\n';
}

void trace_for_a_cluster(const pw::models::Gpt2Options& options, const Batch& whole_batch) {
  Gpt2 large = pw::deferred([&] { return Gpt2(options); });
  const auto step = [&](const Batch& b) { return pw::models::token_loss(large(b.ids), b.labels); };
  pw::trace(large.ptr(), whole_batch, step, pw::parse_config("hardware=h100,bf16=true")).save("trace.pb");
}

void train(const pw::World& world, const pw::Config& config, int steps) {
  const pw::models::Gpt2Options options{11, 8, 8, 2, 2, 0};
  pw::DistributedModel(world, Gpt2(options).ptr(), config).save_weights("gpt2.safetensors");

  Gpt2 net = pw::deferred([&] { return Gpt2(options); });
  torch::optim::AdamW optimizer(net->parameters());
  pw::DistributedModel model(world, net.ptr(), config);
  model.load_weights("gpt2.safetensors");  // optional

  const auto loss = [&](const Batch& b) { return pw::models::token_loss(net(b.ids), b.labels); };
  const Batch largest_batch = batch_of(0);
  model.prepare(largest_batch, loss, {optimizer});  // runs no step, and changes no buffer or draw
  model.plan().save("plan.txtpb");                  // a later job can set plan_file=plan.txtpb

  int step = 0;
  if (auto resumed = model.resume("run", {optimizer})) step = std::stoi(resumed->user_data[0]);
  while (step < steps) {
    const pw::StepResult result = model.train_step(batch_of(step), loss);
    model.update(optimizer);
    if (++step % 100 == 0 || result.stop_requested()) {
      model.save_checkpoint("run", {optimizer}, {.user_data = std::to_string(step)});
    }
    if (result.stop_requested()) break;
  }
}

}  // namespace

int main() {
  const pw::World world = pw::World::join();
  if (world.rank() == 0) read_configs();
  if (world.rank() == 0) trace_for_a_cluster({11, 8, 8, 2, 2, 0}, batch_of(0));
  train(world, pw::parse_config("microbatches=2"), 100);
}
