#pragma once

namespace pipewright::proto {

// From now on, this process's errors and warnings say `torch.no_grad()` for `torch::NoGradGuard`, and so on.
void use_python_names();

}  // namespace pipewright::proto
