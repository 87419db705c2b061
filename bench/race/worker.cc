// One rank of Pipewright's entry in the race. contestant.py starts it, and describes what they say to each other.

#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/strings/str_cat.h>
#include <torch/optim/adamw.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <exception>
#include <fstream>
#include <iostream>
#include <string>

#include "bench/race/task.h"
#include "pipewright/pipewright.h"

ABSL_FLAG(std::string, channel, "", "The folder that holds the race's pipes");
ABSL_FLAG(std::string, workload, "", "An entry of workloads.toml, as JSON");
ABSL_FLAG(std::string, config, "", "Pipewright's config, such as microbatches=8");

namespace pipewright::bench {
namespace {

void serve() {
  const World world = World::join();
  const std::string channel = absl::GetFlag(FLAGS_channel);
  std::ifstream commands(absl::StrCat(channel, "/commands.", world.rank()));
  if (!commands) throw Error(absl::StrCat("no race is waiting in \"", channel, "\". Start one with `make bench`."));
  std::ofstream replies(absl::StrCat(channel, "/replies.", world.rank()));
  const auto reply = [&](const nlohmann::json& value) { replies << value << '\n' << std::flush; };

  reply(getpid());
  commands.ignore();

  const auto workload = nlohmann::json::parse(absl::GetFlag(FLAGS_workload));
  const Task task = make_task(workload);
  torch::optim::AdamW optimizer(task.module->parameters(), workload.at("learning_rate").get<double>());
  DistributedModel model(
      world, task.module,
      parse_config(absl::GetFlag(FLAGS_config)).set("device", workload.at("device").get<std::string>()));

  const auto batch = slice_batch(task.batch, model.replica_slice());

  for (int steps = 0; commands >> steps;) {
    double loss = 0;
    for (int i = 0; i < steps; ++i) {
      loss = model.train_step(batch, task.loss).loss();
      model.update(optimizer);
    }
    // Reading a weight waits for the last update.
    model.local_parameters().begin()->second.flatten()[0].item();
    reply(loss);
  }
}

}  // namespace
}  // namespace pipewright::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  try {
    pipewright::bench::serve();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
