// fine_tune WEIGHTS FOLDER: trains distilgpt2, without dropout, on the batches in FOLDER/batches.pt. Writes the first
// logits and every loss to FOLDER/results.pt, and a checkpoint into FOLDER.
#include <absl/strings/strip.h>

#include <fstream>

#include "models/gpt2.h"
#include "models/token_loss.h"
#include "pipewright/pipewright.h"

int main(int /*argc*/, char** argv) {
  const std::filesystem::path folder = argv[2];
  const pw::World world = pw::World::join();
  pw::models::Gpt2 net =
      pw::deferred([] { return pw::models::Gpt2(pw::models::Gpt2Options{50257, 1024, 768, 6, 12, 0}); });
  torch::optim::AdamW optimizer(net->parameters(), 1e-4);
  pw::DistributedModel model(world, net.ptr(), pw::parse_config("microbatches=2"));
  model.load_weights(argv[1], {.strict = false, .rename = [](const std::string& name) {
                                 return std::string(absl::StripPrefix(name, "transformer."));
                               }});

  std::ifstream file(folder / "batches.pt", std::ios::binary);
  const at::Tensor batches = torch::pickle_load({std::istreambuf_iterator<char>(file), {}}).toTensor();
  const at::Tensor logits =
      model
          .eval_step(batches[0],
                     [&](const at::Tensor& ids) { return pw::StepOutput{.tensors = {{"logits", net(ids)}}}; })
          .concat("logits");
  std::vector<double> losses;
  for (const at::Tensor& batch : batches.unbind()) {
    losses.push_back(model
                         .train_step(batch,
                                     [&](const at::Tensor& ids) {
                                       return pw::models::token_loss(net(ids.slice(1, 0, -1)), ids.slice(1, 1));
                                     })
                         .loss());
    model.update(optimizer);
  }
  model.save_checkpoint(folder, {optimizer});
  const std::vector<char> results = torch::pickle_save(std::tuple(logits, at::tensor(losses)));
  if (world.rank() == 0)
    std::ofstream(folder / "results.pt", std::ios::binary).write(results.data(), std::ssize(results));
}
