// All of LibTorch, for code that builds models.
#pragma once

#include <torch/torch.h>

#include "cmake/pch/torch.h"
