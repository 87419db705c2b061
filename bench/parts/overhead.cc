// What recording and agreeing cost a real job: their share of a step, memory over many steps, and the time to an error.
#include <absl/strings/str_format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>

#include "models/gpt2.h"
#include "models/token_loss.h"
#include "pipewright/pipewright.h"

namespace {

namespace models = pipewright::models;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

class Training {
 public:
  Training(const models::Gpt2Options& options, const char* config)
      : net_(options),
        optimizer_(net_->parameters()),
        model_(pw::World::join(), net_.ptr(), pw::parse_config(config)) {}

  // Returns the share of the step that went to slicing, recording and agreeing.
  double step(int64_t rows, int64_t length) {
    const at::Tensor ids = at::randint(256, {rows, length}, generator_, at::kLong);
    const auto start = std::chrono::steady_clock::now();
    const pw::StepResult result =
        model_.train_step(ids, [&](const at::Tensor& b) { return models::token_loss(net_(b), b); });
    model_.update(optimizer_);
    return result.overhead_seconds() / seconds_since(start);
  }

  // Steps in which one rank, the `odd` one, is at fault.
  void realign() { generator_.set_current_seed(0); }
  void other_batch(bool odd) { step(odd ? 31 : 32, 64); }
  void other_call(bool odd) { odd ? void(model_.update(optimizer_)) : void(step(32, 64)); }
  void other_config(bool odd) {
    pw::DistributedModel(pw::World::join(), torch::nn::Linear(2, 2).ptr(), pw::parse_config(odd ? "seed=1" : "seed=2"));
  }
  void exception(bool odd) { step(32, odd ? 1000 : 64); }

 private:
  models::Gpt2 net_;
  torch::optim::AdamW optimizer_;
  pw::DistributedModel model_;
  at::Generator generator_ = at::detail::createCPUGenerator(0);
};

void report(const std::string& label, const std::string& mine) {
  const std::vector<std::string> all = pw::World::join().all_gather(mine);
  if (pw::World::join().rank() == 0) absl::PrintF("%-52s %s\n", label, absl::StrJoin(all, "   "));
}

// The race's `deep` workload. Steps of length 64 alternate with steps of a length that none had before.
void measure_share(const std::string& config) {
  Training training({256, 80, 128, 12, 4, 0.1}, config.c_str());
  for (int i = 0; i < 2; ++i) training.step(32, 64);
  std::vector<double> same;
  std::vector<double> fresh;
  for (int64_t length = 56; length <= 71; ++length) {
    if (length == 64) continue;
    same.push_back(training.step(32, 64));
    fresh.push_back(training.step(32, length));
  }
  const auto summary = [](std::vector<double> shares) {
    std::ranges::sort(shares);
    return absl::StrFormat("%.1f%% (%.1f to %.1f)", 100 * shares[shares.size() / 2], 100 * shares.front(),
                           100 * shares.back());
  };
  report("recording and agreeing, same length, " + config, summary(same));
  report("recording and agreeing, new length, " + config, summary(fresh));
}

void measure_errors() {
  Training training({256, 80, 128, 12, 4, 0.1}, "microbatches=8");
  for (const auto& [name, fault] : {std::pair("batch", &Training::other_batch),
                                    {"call", &Training::other_call},
                                    {"config", &Training::other_config},
                                    {"exception", &Training::exception}}) {
    training.realign();
    training.step(32, 64);
    const auto start = std::chrono::steady_clock::now();
    try {
      (training.*fault)(pw::World::join().rank() == 1);
    } catch (const pw::Error&) {
      report(absl::StrFormat("from one rank's odd %s to the error, by rank", name),
             absl::StrFormat("%.1f ms", 1e3 * seconds_since(start)));
    }
  }
}

double resident_mebibytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return static_cast<double>(resident * sysconf(_SC_PAGESIZE)) / (1 << 20);
}

// A small model, so that a leak is large beside it. Each of its 2,000 steps has a shape of its own.
void measure_memory() {
  Training training({256, 128, 8, 2, 1, 0.1}, "microbatches=2");
  for (int step = 1; step <= 2000; ++step) {
    const int shape = step * 1237 % 2000;
    training.step(2 + shape / 125, 2 + shape % 125);
    if (step % 500 == 0)
      report(absl::StrFormat("resident after %d steps of new shapes, by rank", step),
             absl::StrFormat("%.1f MiB", resident_mebibytes()));
  }
}

}  // namespace

int main() {
  measure_memory();
  for (const char* config : {"microbatches=4", "microbatches=8"}) measure_share(config);
  measure_errors();
}
