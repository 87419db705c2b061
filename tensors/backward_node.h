// These functions add and run steps in LibTorch's autograd graph whose backwards are closures.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <functional>
#include <memory>
#include <span>
#include <utility>

namespace pipewright {

using Gradients = torch::autograd::variable_list;
// The type is a shared_ptr or an intrusive_ptr, depending on LibTorch's version.
using AutogradNodePtr = decltype(torch::autograd::Edge::function);

template <class T, class Pointer = AutogradNodePtr, class... Arguments>
Pointer make_autograd_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<T>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  }
}

// Makes `outputs`, which have no history, a function of `inputs`. `backward` runs at most once, and maps the outputs'
// gradients to the inputs'; any of either may be undefined. Without inputs it runs as soon as it can.
void attach_backward(std::span<const at::Tensor> outputs, std::span<const at::Tensor> inputs,
                     std::function<Gradients(Gradients)> backward);

// Has `hook` called before each step of the outputs' history that was made since at::sequence_number gave `first`.
void before_backward(std::span<const at::Tensor> outputs, uint64_t first, const std::function<void()>& hook);

// Runs the backward from `roots`, which is given `seeds`. Each seed is freed as soon as it has been used, and
// `on_start` is called once the engine has started.
void run_backward(torch::autograd::edge_list roots, Gradients seeds, const std::function<void()>& on_start = [] {});

}  // namespace pipewright
