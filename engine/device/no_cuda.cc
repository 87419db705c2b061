#include "engine/device/accelerator.h"

namespace pipewright {

Accelerator* built_in_accelerator() { return nullptr; }

}  // namespace pipewright
