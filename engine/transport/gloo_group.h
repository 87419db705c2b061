#pragma once

#include <memory>
#include <vector>

#include "engine/transport/group.h"
#include "launcher/membership.h"

namespace pipewright {

// Connects the job's `ranks`, of which this process is the `index`-th. All of them must call it, with a `name` that no
// other group has. Tensors on a GPU go through pinned memory.
std::unique_ptr<Group> make_gloo_group(Membership& membership, const std::string& name, const std::vector<int>& ranks,
                                       int index, std::chrono::milliseconds timeout);
std::unique_ptr<Group> make_group_of_one();

}  // namespace pipewright
