// A program that trains, saves and resumes, for the tests of checkpoints.
#pragma once

#include <absl/strings/str_cat.h>
#include <sys/resource.h>

#include <csignal>
#include <set>

#include "tests/engine/optimizers.h"
#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {

inline MakeOptimizer adamw(double rate = 0.01) {
  return optimizer_with<torch::optim::AdamW>(torch::optim::AdamWOptions(rate).eps(1e-4));
}

// One start of a program. Its layers are wide enough for each replica to have a share of them.
struct Start {
  Start(const std::string& config, int seed, const MakeOptimizer& make = adamw(), double dropout = 0)
      : net(seeded_net(seed)),
        optimizer(make(net->parameters())),
        model(World::join(), net, parse_config(config + ",microbatches=2")),
        dropout(dropout) {}

  static std::shared_ptr<Toy> seeded_net(int seed) {
    torch::manual_seed(seed);
    auto net = std::make_shared<Toy>();
    net->kept = net->register_parameter("wide", torch::randn({50, kWidth}).t().contiguous().t());
    net->register_parameter("unused", torch::randn({3}));
    return net;
  }

  // The batches come from the program's own generator, and "wide" is tied between the first stage and the last.
  void train(int steps, bool own_draws = false) {
    for (int step = 0; step < steps; ++step) {
      const Batch batch = toy_batch(8, own_draws ? torch::randint(1000, {}).item<int>() : done);
      model.train_step(slice_batch(batch, model.replica_slice()), [&](const Batch& b) {
        if (dropout > 0) net->total.add_(b.at("x").sum(0));
        const at::Tensor h = net->through(0, 4, at::dropout(b.at("x") + net->kept.mean(0), dropout, true));
        return at::cross_entropy_loss(at::linear(at::dropout(h, dropout, true), net->kept), b.at("y"));
      });
      model.update(*optimizer);
      ++done;
    }
  }
  void save(const std::filesystem::path& folder, int keep = 2, bool background = false) {
    model.save_checkpoint(folder, {*optimizer}, {absl::StrCat(done), keep, background});
  }
  void resume(const std::filesystem::path& folder) {
    done = std::stoi(model.resume(folder, {*optimizer}).value().user_data.at(0));
  }

  std::shared_ptr<Toy> net;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  DistributedModel model;
  double dropout;
  int done = 0;
};

inline std::vector<std::string> all_layouts() {
  std::vector<std::string> configs = layouts("");
  if (World::join().size() > 1) {
    configs.emplace_back("ddp=true,shard_optimizer_state=true");
    configs.push_back(configs[1] + "shard_optimizer_state=true,placement_strategy=spread");
    configs.emplace_back(World::join().size() == 2 ? "tensor_parallel_degree=2"
                                                   : "tensor_parallel_degree=2,sharded_data_parallel_degree=2");
  }
  return configs;
}

inline std::set<std::string> names_in(const std::filesystem::path& folder) {
  std::set<std::string> names;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder)) names.insert(path.filename());
  return names;
}

// While this lives, the last rank can write no file of more than a few bytes.
class FullDisk {
 public:
  FullDisk() {
    getrlimit(RLIMIT_FSIZE, &usual_);
    const rlimit tiny{16, usual_.rlim_max};
    if (World::join().rank() == World::join().size() - 1) setrlimit(RLIMIT_FSIZE, &tiny);
  }
  FullDisk(const FullDisk&) = delete;
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &usual_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  rlimit usual_{};
  sighandler_t handler_ = std::signal(SIGXFSZ, SIG_IGN);
};

}  // namespace pipewright::testing
