#include "engine/parameters/shard_exchange.h"

#include <ATen/ATen.h>

#include <set>

namespace pipewright {

void ShardExchange::prefetch(Weight weight) {
  if (!arriving_.contains(weight)) meet({Request::kGather, weight});
}

at::Tensor ShardExchange::gather(Weight weight) {
  prefetch(weight);
  return arriving_.extract(weight).mapped().get();
}

void ShardExchange::add(int parameter, absl::FunctionRef<void(const at::Tensor&, bool)> add) {
  const auto [sum, is_new] = sums_.try_emplace(parameter);
  if (is_new) sum->second = empty_gradient(parameter);
  add(sum->second, is_new);
}

void ShardExchange::reduce(int parameter) {
  if (sums_.contains(parameter)) meet({Request::kReduce, {parameter}});
}

void ShardExchange::settle() {
  while (meet({})) {
  }
  finish_reduction();
  for (const auto& [weight, arrival] : std::exchange(arriving_, {})) arrival.wait();
}

bool ShardExchange::meet(Request own) {
  std::set<Request> requests{own};
  if (!are_in_step_) {
    Group& sharers = rank_.mesh.sharers();
    const at::Tensor all = at::empty({sharers.size(), 3}, at::kInt);
    sharers.all_gather(
        all, at::tensor({int{own.kind}, own.weight.parameter, static_cast<int>(own.weight.dtype)}, at::kInt))();
    for (const int* next = all.data_ptr<int>(); next < all.data_ptr<int>() + all.numel(); next += 3)
      requests.insert({static_cast<Request::Kind>(next[0]), {next[1], static_cast<at::ScalarType>(next[2])}});
  }
  requests.erase(Request());
  for (const Request& request : requests) {
    if (request.kind == Request::kReduce) {
      start_reduction(request.weight.parameter);
    } else if (request == own) {
      arriving_[request.weight] = start_gather(request.weight);
    } else {
      start_gather(request.weight).wait();
    }
  }
  return !requests.empty();
}

Arrival ShardExchange::start_gather(Weight weight) const {
  if (!rank_.placement.holds(rank_.mesh.partition(), weight.parameter)) return {{}, [] {}};
  return pipewright::start_gather(rank_.mesh.shards(), rank_.model.real_parameter(weight.parameter).tensor_data(),
                                  rank_.parts.shard_of(weight.parameter).value(), weight.dtype);
}

void ShardExchange::start_reduction(int parameter) {
  finish_reduction();
  const auto own = sums_.extract(parameter);
  reduction_.emplace(parameter,
                     start_reduce_scatter(rank_.mesh.shards(), own ? own.mapped() : empty_gradient(parameter).zero_(),
                                          rank_.parts.shard_of(parameter).value()));
}

void ShardExchange::finish_reduction() {
  if (!reduction_) return;
  const int parameter = reduction_->first;
  const at::Tensor shard = reduction_->second.get();
  reduction_.reset();
  gradients_->add(parameter, [&](const at::Tensor& sum, bool empty) { empty ? sum.copy_(shard) : sum.add_(shard); });
}

at::Tensor ShardExchange::empty_gradient(int parameter) const {
  const at::Tensor& shard = rank_.model.real_parameter(parameter);
  const Split& split = rank_.parts.shard_of(parameter).value();
  return empty_with_room(rank_.mesh.shards(), split.with_length(shard.sizes(), split.size()), split,
                         at::dtype(widened(shard.scalar_type())).device(rank_.device));
}

}  // namespace pipewright
