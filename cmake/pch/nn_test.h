#pragma once

#include "cmake/pch/nn.h"
#include "cmake/pch/test.h"
