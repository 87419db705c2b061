#include "bench/race/task.h"

#include <absl/strings/str_cat.h>
#include <torch/nn/functional/loss.h>
#include <torch/utils.h>

#include <string>

#include "models/encoder_decoder.h"
#include "models/gpt2.h"
#include "models/lstm_language_model.h"
#include "models/token_loss.h"
#include "models/unet.h"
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

// The batch is the source, its mask, the target, its mask and the labels. Rows are between half full and full.
Task encoder_decoder_task(int64_t rows, const nlohmann::json& options) {
  const int64_t vocabulary = options.at("vocabulary");
  const int64_t sequence = options.at("sequence");
  const models::EncoderDecoder net(models::EncoderDecoderOptions{.vocabulary = vocabulary,
                                                                 .positions = sequence,
                                                                 .width = options.at("width"),
                                                                 .layers = options.at("layers"),
                                                                 .heads = options.at("heads"),
                                                                 .dropout = options.at("dropout")});
  const at::Tensor ids = torch::randint(vocabulary, {3, rows, sequence}, torch::kLong);
  const at::Tensor lengths = torch::randint((sequence + 1) / 2, sequence + 1, {2, rows, 1}, torch::kLong);
  const at::Tensor masks = torch::arange(sequence) < lengths;
  return {.module = net.ptr(),
          .batch = {ids[0], masks[0], ids[1], masks[1], ids[2].masked_fill(~masks[1], models::kIgnoredLabel)},
          .loss = [net = net.ptr()](const Task::Batch& batch) {
            return models::token_loss(net->forward(batch[0], batch[1], batch[2], batch[3]), batch[4]);
          }};
}

Task unet_task(int64_t rows, const nlohmann::json& options) {
  const int64_t channels = options.at("channels");
  const int64_t classes = options.at("classes");
  const int64_t side = options.at("side");
  const models::UNet net(models::UNetOptions{
      .channels = channels, .classes = classes, .width = options.at("width"), .depth = options.at("depth")});
  const at::Tensor images = torch::randn({rows, channels, side, side});
  const at::Tensor labels = torch::randint(classes, {rows, side, side}, torch::kLong);
  return {.module = net.ptr(), .batch = {images, labels}, .loss = [net = net.ptr()](const Task::Batch& batch) {
            return torch::nn::functional::cross_entropy(net->forward(batch[0]), batch[1]);
          }};
}

// The batch is [rows, steps], and the model takes [steps, rows].
Task lstm_task(int64_t rows, const nlohmann::json& options) {
  const int64_t vocabulary = options.at("vocabulary");
  const int64_t sequence = options.at("sequence");
  const models::LstmLanguageModel net(models::LstmOptions{.vocabulary = vocabulary,
                                                          .width = options.at("width"),
                                                          .layers = options.at("layers"),
                                                          .dropout = options.at("dropout")});
  return {.module = net.ptr(),
          .batch = torch::randint(vocabulary, {2, rows, sequence}, torch::kLong).unbind(),
          .loss = [net = net.ptr()](const Task::Batch& batch) {
            return models::token_loss(net->forward(batch[0].t(), {}).first, batch[1].t());
          }};
}

}  // namespace

Task make_task(const nlohmann::json& workload) {
  torch::manual_seed(0);
  const std::string model = workload.at("model");
  const int64_t rows = workload.at("batch");
  const nlohmann::json& options = workload.at("options");
  if (model == "gpt2") return gpt2_task(rows, options);
  if (model == "encoder_decoder") return encoder_decoder_task(rows, options);
  if (model == "unet") return unet_task(rows, options);
  if (model == "lstm") return lstm_task(rows, options);
  throw Error(absl::StrCat("there is no task for the model \"", model, "\". Add one to bench/race/task.cc."));
}

}  // namespace pipewright::bench
