#include "engine/parameters/gradient_buckets.h"

#include <ATen/ATen.h>
#include <absl/log/absl_check.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

#include "engine/parameters/parameter_hooks.h"
#include "engine/parameters/scale_and_square.h"
#include "tracer/autograd_marker.h"

namespace pipewright {
namespace {

// Every gradient starts on a cache line, whatever its dtype.
int64_t padded(int64_t elements) { return (elements + 31) / 32 * 32; }

// Returns the order in which gradients become complete, as near as the plan tells: later stages and later layers come
// first. Tied parameters come last, since their all-reduce waits for the earliest stage.
std::vector<int> completion_order(const Placement& placement, const std::vector<bool>& trainable) {
  std::vector<int> order;
  for (int parameter = 0; parameter < std::ssize(trainable); ++parameter) {
    if (trainable[parameter]) order.push_back(parameter);
  }
  std::ranges::sort(order, {}, [&](int parameter) {
    const ParameterUse first_use{parameter, 0};
    return std::tuple(placement.holders(parameter).size() > 1, -placement.assign({}, {&first_use, 1}), -parameter);
  });
  return order;
}

}  // namespace

GradientBuckets::GradientBuckets(const ParameterStore& store, std::vector<bool> trainable)
    : store_(store),
      model_(*store.tensors()),
      device_(store.mesh().device()),
      trainable_(std::move(trainable)),
      slots_(trainable_.size()) {
  struct Filling {
    size_t bucket;
    int64_t bytes;
  };
  const Placement& placement = store.placement();
  std::map<std::pair<std::vector<int>, at::ScalarType>, Filling> filling;
  for (const int parameter : completion_order(placement, trainable_)) {
    if (!placement.holds(store.mesh().partition(), parameter)) continue;
    // Ranks whose parts differ in size must still have the same buckets.
    TensorType type = model_.whole_type(parameter);
    type.dtype = widened(type.dtype);
    const int64_t bytes = type.bytes() / store.parts().count(parameter);
    const std::vector<int> ranks = store.mesh().layout().ranks_where([&](Place other) {
      return placement.holds(other.partition, parameter) && store.parts().has_same_part(parameter, other);
    });
    const auto [entry, fresh] = filling.try_emplace({ranks, type.dtype});
    if (fresh || entry->second.bytes + bytes > store.bucket_bytes()) {
      entry->second = {buckets_.size(), 0};
      buckets_.push_back(
          {.group = &device_.group(Job::Purpose::kGradients, ranks), .is_measured = store.is_counted_here(parameter)});
    }
    buckets_[entry->second.bucket].parameters.push_back(parameter);
    entry->second.bytes += bytes;
  }
  for (int i = 0; i < std::ssize(buckets_); ++i) allocate(buckets_[i], i);
}

void GradientBuckets::allocate(Bucket& bucket, int index) {
  const auto tensor = [&](int parameter) -> const at::Tensor& { return model_.parameters()[parameter].tensor; };
  int64_t elements = 0;
  for (const int parameter : bucket.parameters) elements += padded(tensor(parameter).numel());
  const at::Tensor& first = tensor(bucket.parameters.front());
  bucket.flat = at::zeros({elements}, first.options().dtype(widened(first.scalar_type())));
  for (int64_t offset = 0; const int parameter : bucket.parameters) {
    const at::Tensor& like = tensor(parameter);
    slots_[parameter] = {.sum = bucket.flat.as_strided(like.sizes(), like.strides(), offset).tensor_data(),
                         .bucket = index};
    offset += padded(like.numel());
  }
}

bool GradientBuckets::fits(const std::vector<bool>& trainable) const {
  return trainable_ == trainable && std::ranges::all_of(buckets_, [&](const Bucket& bucket) {
           return widened(model_.parameters()[bucket.parameters.front()].tensor.scalar_type()) ==
                  bucket.flat.scalar_type();
         });
}

int64_t GradientBuckets::bytes() const {
  size_t bytes = 0;
  for (const Bucket& bucket : buckets_) bytes += bucket.flat.nbytes();
  return static_cast<int64_t>(bytes);
}

void GradientBuckets::open() {
  closing_ = false;
  for (size_t parameter = 0; parameter < slots_.size(); ++parameter) {
    Slot& slot = slots_[parameter];
    slot.empty = true;
    at::Tensor& gradient = model_.parameters()[parameter].tensor.mutable_grad();
    if (slot.sum.defined() && gradient.defined()) slot.carried = std::exchange(gradient, {}).clone();
  }
}

void GradientBuckets::add(int parameter, absl::FunctionRef<void(const at::Tensor&, bool)> add) {
  Slot& slot = slots_[parameter];
  ABSL_CHECK(slot.sum.defined() && (!closing_ || slot.bucket >= reduced_));
  add(slot.sum, std::exchange(slot.empty, false));
}

void GradientBuckets::scale(double factor) {
  for (const Slot& slot : slots_) {
    if (!slot.empty) slot.sum.mul_(factor);
  }
}

void GradientBuckets::expect(std::vector<bool> wanted, const std::vector<int>& contributions) {
  closing_ = true;
  wanted_ = std::move(wanted);
  reduced_ = 0;
  reductions_.clear();
  for (Bucket& bucket : buckets_) {
    bucket.incomplete = 0;
    for (const int parameter : bucket.parameters) bucket.incomplete += contributions[parameter];
  }
}

bool GradientBuckets::complete(int parameter) { return closing_ && --buckets_[bucket_of(parameter)].incomplete == 0; }

void GradientBuckets::reduce(int bucket) {
  ABSL_CHECK(closing_ && bucket == reduced_ && is_complete(bucket));
  ++reduced_;
  bool any = false;
  for (const int parameter : buckets_[bucket].parameters) {
    if (!wanted_[parameter]) continue;
    any = true;
    if (slots_[parameter].empty) slots_[parameter].sum.zero_();
  }
  if (any) reductions_.push_back(buckets_[bucket].group->all_reduce(buckets_[bucket].flat));
}

at::Tensor GradientBuckets::close(std::optional<double> loss_scale, bool measures) {
  ABSL_CHECK_EQ(reduced_, count());
  for (const Wait& wait : std::exchange(reductions_, {})) wait();
  measures |= loss_scale.has_value();
  std::vector<at::Tensor> squares;
  for (size_t parameter = 0; parameter < slots_.size(); ++parameter) {
    Slot& slot = slots_[parameter];
    if (!slot.sum.defined()) continue;
    at::Tensor gradient = std::exchange(slot.carried, {});
    const at::Tensor& tensor = model_.parameters()[parameter].tensor;
    const bool is_hooked = wanted_[parameter] && has_hooks(tensor);
    // The unscaling goes with the measuring, in one pass over memory, unless there is something to do in between.
    double factor = wanted_[parameter] ? 1 / loss_scale.value_or(1) : 1;
    if ((gradient.defined() || is_hooked) && factor != 1) slot.sum.mul_(std::exchange(factor, 1));
    if (is_hooked) call_gradient_hooks(store_, static_cast<int>(parameter), slot.sum);
    if (wanted_[parameter]) gradient = gradient.defined() ? slot.sum.add_(gradient) : slot.sum;
    if (!gradient.defined()) continue;

    tensor.mutable_grad() = gradient.to(tensor.scalar_type());
    if (is_hooked) call_accumulation_hooks(store_, static_cast<int>(parameter));
    if (!tensor.grad().defined()) continue;
    if (measures && buckets_[slot.bucket].is_measured) {
      squares.push_back(scale_and_square(device_, tensor.grad(), factor));
    } else if (factor != 1) {
      tensor.grad().mul_(factor);
    }
  }
  closing_ = false;
  return measures ? total_of_squares(device_, squares) : at::Tensor();
}

}  // namespace pipewright
