#pragma once

#include <memory>
#include <vector>

#include "engine/launch/membership.h"
#include "engine/transport/group.h"

namespace pipewright {

// Connects the job's `ranks`, of which this process is the `index`-th. All of them must call it, with a `name` that no
// other group has.
std::unique_ptr<Group> make_gloo_group(Membership& membership, const std::string& name, std::vector<int> ranks, int index, std::chrono::milliseconds timeout);
std::unique_ptr<Group> make_group_of_one();

}  // namespace pipewright
