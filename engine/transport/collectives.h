// These blocking collectives take things other than one tensor of a size that all members know.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/transport/group.h"

namespace pipewright {

std::vector<std::string> all_gather(Group& group, std::string_view mine);
std::string broadcast(Group& group, std::string_view text, int from);

void send_text(Group& group, std::string_view text, int to);
std::string receive_text(Group& group, int from);

// A shared tensor has the same shape on every member, and its contents are right on the member `from`.
struct Shared {
  at::Tensor tensor;
  int from;
};
// Gives all members the right contents, in place. Small CPU tensors travel together.
void broadcast_all(Group& group, std::span<const Shared> tensors);

// Returns `tensor` as a Group takes it: contiguous, and outside autograd.
at::Tensor for_sending(const at::Tensor& tensor);

}  // namespace pipewright
