#include "proto/python_names.h"

#include <absl/strings/str_replace.h>

#include "pipewright/error.h"

namespace pipewright::proto {

void use_python_names() {
  detail::translate_names = [](const std::string& message) {
    return absl::StrReplaceAll(message, {{"an empty std::optional", "None"},
                                         {"at::Tag::", "torch.Tag."},
                                         {"CheckpointOptions::", ""},
                                         {"data_ptr, accessor, printing", "data_ptr, DLPack"},
                                         {"item<bool>()", "item()"},
                                         {"LibTorch", "PyTorch"},
                                         {"nn::", "nn."},
                                         {"pipewright::deferred", "pw.deferred"},
                                         {"Slice::", "Slice."},
                                         {"StepOutput::", "StepOutput."},
                                         {"TORCH_LIBRARY", "torch.library.custom_op"},
                                         {"torch::", "torch."},
                                         {"torch::autograd::", "torch.autograd."},
                                         {"torch::NoGradGuard", "torch.no_grad()"},
                                         {"World::", "World."}});
  };
}

}  // namespace pipewright::proto
