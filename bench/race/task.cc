#include "bench/race/task.h"

#include <absl/strings/str_cat.h>
#include <torch/utils.h>

#include <string>

#include "models/gpt2.h"
#include "models/token_loss.h"
#include "pipewright/error.h"

namespace pipewright::bench {
namespace {

Task gpt2_task(int64_t rows, const nlohmann::json& options) {
  const int64_t vocabulary = options.at("vocabulary");
  const int64_t sequence = options.at("sequence");
  const models::Gpt2 net(models::Gpt2Options{.vocabulary = vocabulary,
                                             .positions = sequence,
                                             .width = options.at("width"),
                                             .layers = options.at("layers"),
                                             .heads = options.at("heads"),
                                             .dropout = options.at("dropout")});
  return {.module = net.ptr(),
          .batch = torch::randint(vocabulary, {2, rows, sequence}, torch::kLong).unbind(),
          .loss = [net = net.ptr()](const Task::Batch& batch) {
            return models::token_loss(net->forward(batch[0]), batch[1]);
          }};
}

}  // namespace

Task make_task(const nlohmann::json& workload) {
  torch::manual_seed(0);
  const std::string model = workload.at("model");
  if (model == "gpt2") return gpt2_task(workload.at("batch"), workload.at("options"));
  throw Error(absl::StrCat("there is no task for the model \"", model, "\". Add one to bench/race/task.cc."));
}

}  // namespace pipewright::bench
