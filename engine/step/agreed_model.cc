#include "engine/step/agreed_model.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include "engine/device/rank_device.h"
#include "engine/parameters/same_module.h"
#include "passes/fusion.h"
#include "pipewright/error.h"
#include "proto/config.h"

namespace pipewright {
namespace {

std::string describe(const proto::Config& config) {
  return absl::StrCat("the config {",
                      absl::StrReplaceAll(absl::StripAsciiWhitespace(proto::to_string(config)), {{"\n", ", "}}), "}");
}

}  // namespace

AgreedModel agree_on_model(Job& job, const torch::nn::Module* module, const proto::Config& config) {
  AgreedModel model;
  Claim claim{.call = Call::kCreateModel, .arguments_are = "configs"};
  agree_after(job, claim, [&] {
    if (module == nullptr) throw Error("DistributedModel was given a null module.");
    model.resolved = proto::resolve(config, job.size());
    choose_devices(model.resolved);
    // These two throw if the config names what does not exist.
    rules_of(model.resolved);
    named_hardware(model.resolved);
    model.tensors = std::make_shared<ModelTensors>(*module);
    if (model.resolved.device() == proto::Config::CPU && !model.tensors->device().is_cpu())
      throw Error("config: device=cpu, but the module is on a GPU. Leave it on the CPU, or remove that setting.");
    const bool is_auto = config.layout() == proto::Config::Layout::AUTO;
    claim.arguments =
        Digest().add(proto::to_string(model.resolved)).add(is_auto ? proto::to_string(config) : "").value();
    claim.describe = [&] { return describe(config); };
  });
  agree_on_module(job, claim, *model.tensors);
  return model;
}

}  // namespace pipewright
