#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>
#include <vector>

#include "engine/transport/group.h"

namespace pipewright {

// Connects the job's `ranks`, of which this process is the `index`-th, over loopback. All of them must call it. A group
// of one needs no store.
std::unique_ptr<Group> make_gloo_group(const c10::intrusive_ptr<c10d::Store>& store, std::vector<int> ranks, int index,
                                       std::chrono::milliseconds timeout);

}  // namespace pipewright
