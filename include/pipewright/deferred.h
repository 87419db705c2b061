#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <optional>
#include <type_traits>

namespace pipewright {

namespace detail {
// `make` returns the module that it made, if it can tell.
void construct_deferred(const std::function<const torch::nn::Module*()>& make);
}  // namespace detail

// Runs `make` without keeping the memory of its parameters. Each rank later fills its own, with the values that `make`
// would have given them. Until then they may only be given to an optimizer and to a DistributedModel.
//
//   Gpt2 net = pw::deferred([&] { return Gpt2(options); });
template <class Make>
auto deferred(Make&& make) -> decltype(make()) {
  std::optional<decltype(make())> made;
  detail::construct_deferred([&]() -> const torch::nn::Module* {
    made.emplace(make());
    if constexpr (requires { static_cast<const torch::nn::Module*>(made->get()); }) {
      return made->get();
    } else {
      return nullptr;
    }
  });
  return *std::move(made);
}

}  // namespace pipewright
