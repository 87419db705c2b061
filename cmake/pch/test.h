#pragma once

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "cmake/pch/base.h"
