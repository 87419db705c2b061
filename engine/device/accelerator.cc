#include "engine/device/accelerator.h"

namespace pipewright {
namespace {

Accelerator* installed = nullptr;

}  // namespace

Accelerator* Accelerator::get() { return installed != nullptr ? installed : built_in_accelerator(); }

void Accelerator::install(Accelerator* other) { installed = other; }

}  // namespace pipewright
