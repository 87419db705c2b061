// LibTorch without its stock layers, whose virtual functions every file would instantiate again.
#pragma once

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "cmake/pch/base.h"
