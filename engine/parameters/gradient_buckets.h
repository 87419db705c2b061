// The buckets accumulate this rank's gradients over microbatches in place. They are then all-reduced over every rank
// that has the same part of the parameter: a replica, a tensor-parallel rank, or another stage of a tied parameter.
//
// Gradients are views of flat buckets. The schedule says when each bucket is reduced, and backward work goes on
// meanwhile. Nothing is ever zeroed ahead, because the first gradient of a step overwrites. A 16-bit parameter's
// gradient is summed in fp32 too, and rounded once.
#pragma once

#include <absl/functional/function_ref.h>

#include <vector>

#include "engine/parameters/parameter_store.h"

namespace pipewright {

class GradientBuckets {
 public:
  // The call is collective. The buckets hold the parameters that are `trainable`.
  GradientBuckets(const ParameterStore& store, std::vector<bool> trainable);

  bool holds(int parameter) const { return trainable_[parameter]; }
  // Returns whether the buckets hold exactly these parameters, in the dtypes that they have now.
  bool fits(const std::vector<bool>& trainable) const;

  int count() const { return static_cast<int>(buckets_.size()); }
  int bucket_of(int parameter) const { return slots_[parameter].bucket; }
  int64_t bytes() const;

  // Starts a sum. Gradients that the parameters have now are added to it at the end, as backward() would.
  void open();
  // `add` gets the parameter's sum so far, and whether that is empty and to be overwritten.
  void add(int parameter, absl::FunctionRef<void(const at::Tensor& sum, bool empty)> add);
  void scale(double factor);

  // Announces the end of the sum. Both vectors are indexed by parameter. `wanted` says whether any rank has a gradient
  // for it, and `contributions` says how many calls of `complete` are to come on this rank.
  void expect(std::vector<bool> wanted, const std::vector<int>& contributions);
  // Returns whether that was the last call that the parameter's bucket waited for.
  bool complete(int parameter);
  bool is_complete(int bucket) const { return buckets_[bucket].incomplete == 0; }
  // Starts the all-reduce of a complete bucket. Every bucket must be reduced, in their order.
  void reduce(int bucket);
  // Waits for the reductions, and gives each wanted parameter its gradient, divided by the `loss_scale` if there is
  // one. With that or with `measures`, it returns this rank's share of the sum of their squares: a double on the
  // device, to which each part of a parameter adds on one rank only.
  at::Tensor close(std::optional<double> loss_scale, bool measures);

 private:
  struct Slot {
    at::Tensor sum;  // It is undefined if the parameter is frozen or lives on another rank.
    at::Tensor carried;
    int bucket = -1;
    bool empty = true;
  };
  struct Bucket {
    std::vector<int> parameters;
    at::Tensor flat;
    Group* group = nullptr;
    bool is_measured = false;
    int incomplete = 0;
  };

  void allocate(Bucket& bucket, int index);

  const ParameterStore& store_;
  const ModelTensors& model_;
  const RankDevice& device_;
  std::vector<bool> trainable_;
  std::vector<Slot> slots_;  // The vector is indexed by parameter.
  std::vector<Bucket> buckets_;

  bool closing_ = false;
  std::vector<bool> wanted_;
  int reduced_ = 0;
  std::vector<Wait> reductions_;
};

}  // namespace pipewright
