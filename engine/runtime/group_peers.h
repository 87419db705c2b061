#pragma once

#include "engine/transport/split_collectives.h"
#include "ir/kernel.h"

namespace pipewright {

class GroupPeers final : public TensorPeers {
 public:
  explicit GroupPeers(Group& group) : group_(group) {}

  Share share() const override { return share_of(group_); }
  at::Tensor gather(const at::Tensor& part, const Split& split) override {
    return pipewright::gather(group_, part, split);
  }
  at::Tensor reduce_scatter(const at::Tensor& term, const Split& split) override {
    return start_reduce_scatter(group_, term, split).get();
  }
  at::Tensor all_reduce(const at::Tensor& term) override {
    at::Tensor sum = term.clone(at::MemoryFormat::Contiguous);
    group_.all_reduce(sum)();
    return sum;
  }

 private:
  Group& group_;
};

}  // namespace pipewright
