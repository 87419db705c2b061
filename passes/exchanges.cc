#include "passes/exchanges.h"

#include <ATen/ATen.h>

namespace pipewright {
namespace {

at::Tensor make(Move move, const at::Tensor& tensor, const Split& split, TensorPeers& peers) {
  switch (move) {
    case Move::kKeep:
      return tensor;
    case Move::kGather:
      return peers.gather(tensor, split);
    case Move::kReduceScatter:
      return peers.reduce_scatter(tensor, split);
    case Move::kAllReduce:
      return peers.all_reduce(tensor);
    case Move::kCut:
      return split.cut(tensor, peers.share());
    case Move::kPad: {
      at::Tensor whole = at::zeros(split.with_length(tensor.sizes(), split.size()), tensor.options());
      split.copy_in(whole, tensor, peers.share());
      return whole;
    }
    case Move::kOnce:
      break;
  }
  return peers.share().index == 0 ? tensor : at::zeros_like(tensor);
}

}  // namespace

Kernel exchange_kernel(const Exchange& exchange, const Split& split, const TensorType& whole) {
  const auto run = [exchange, split](const Kernel::Call& call) -> Kernel::Result {
    return {{make(exchange.forward, call.inputs[0], split, *call.peers)},
            [move = exchange.backward, split, peers = call.peers](const Tensors& given) -> Kernel::Gradients {
              return {make(move, given[0], split, *peers)};
            }};
  };
  const auto exchanged = [&](Move move) {
    return whole.bytes() * (move == Move::kAllReduce                                ? 2
                            : move == Move::kGather || move == Move::kReduceScatter ? 1
                                                                                    : 0);
  };
  const Task copy{static_cast<double>(whole.bytes())};
  return {.run = run,
          .tasks = {.forward = {copy},
                    .backward_input = std::vector(whole.requires_grad ? 1 : 0, copy),
                    .forward_exchanged_bytes = exchanged(exchange.forward),
                    .backward_exchanged_bytes = whole.requires_grad ? exchanged(exchange.backward) : 0},
          .name = std::string(exchange.name),
          .replaces = std::string(exchange.name),
          .is_cheap = exchange.forward != Move::kReduceScatter && exchange.forward != Move::kAllReduce};
}

}  // namespace pipewright
