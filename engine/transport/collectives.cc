#include "engine/transport/collectives.h"

#include <ATen/ATen.h>

#include <cstring>
#include <map>

namespace pipewright {
namespace {

constexpr size_t kSmallBytes = size_t{1} << 16;

at::Tensor to_tensor(std::string_view text, int64_t size) {
  at::Tensor bytes = at::zeros({size}, at::kByte);
  if (!text.empty()) std::memcpy(bytes.data_ptr(), text.data(), text.size());
  return bytes;
}

std::string to_text(const at::Tensor& bytes, int64_t size) {
  return size == 0 ? std::string() : std::string(static_cast<const char*>(bytes.const_data_ptr()), size);
}

// Lets `transfer` fill `tensor`, through a contiguous copy if need be.
template <class Transfer>
void fill(const at::Tensor& tensor, Transfer transfer) {
  const at::Tensor block = for_sending(tensor);
  transfer(block);
  if (!block.is_alias_of(tensor)) tensor.detach().copy_(block);
}

void broadcast_packed(Group& group, std::span<const at::Tensor> tensors, int from) {
  std::string packed;
  for (const at::Tensor& tensor : tensors)
    packed += to_text(for_sending(tensor), static_cast<int64_t>(tensor.nbytes()));
  group.broadcast(at::from_blob(packed.data(), {std::ssize(packed)}, at::kByte), from)();
  if (group.rank() == from) return;
  for (size_t offset = 0; const at::Tensor& tensor : tensors) {
    fill(tensor, [&](const at::Tensor& block) { std::memcpy(block.data_ptr(), &packed[offset], block.nbytes()); });
    offset += tensor.nbytes();
  }
}

}  // namespace

std::vector<std::string> all_gather(Group& group, std::string_view mine) {
  const at::Tensor sizes = at::empty({group.size(), 1}, at::kLong);
  group.all_gather(sizes, at::full({1}, std::ssize(mine), at::kLong))();
  const auto longest = sizes.max().item<int64_t>();
  const at::Tensor all = at::empty({group.size(), longest}, at::kByte);
  group.all_gather(all, to_tensor(mine, longest))();

  std::vector<std::string> texts;
  texts.reserve(group.size());
  for (int i = 0; i < group.size(); ++i) texts.push_back(to_text(all[i], sizes[i].item<int64_t>()));
  return texts;
}

std::string broadcast(Group& group, std::string_view text, int from) {
  const at::Tensor size = at::full({1}, std::ssize(text), at::kLong);
  group.broadcast(size, from)();
  const at::Tensor bytes = to_tensor(group.rank() == from ? text : "", size.item<int64_t>());
  group.broadcast(bytes, from)();
  return to_text(bytes, bytes.numel());
}

void send_text(Group& group, std::string_view text, int to) {
  group.send(at::full({1}, std::ssize(text), at::kLong), to)();
  group.send(to_tensor(text, std::ssize(text)), to)();
}

std::string receive_text(Group& group, int from) {
  const at::Tensor size = at::empty({1}, at::kLong);
  group.receive(size, from)();
  const at::Tensor bytes = at::empty({size.item<int64_t>()}, at::kByte);
  group.receive(bytes, from)();
  return to_text(bytes, bytes.numel());
}

void broadcast_all(Group& group, std::span<const Shared> tensors) {
  if (group.size() == 1) return;
  std::map<int, std::vector<at::Tensor>> small;
  for (const auto& [tensor, from] : tensors) {
    if (tensor.nbytes() > kSmallBytes || !tensor.is_cpu()) {
      fill(tensor, [&](const at::Tensor& block) { group.broadcast(block, from)(); });
    } else if (tensor.numel() > 0) {
      small[from].push_back(tensor);
    }
  }
  for (const auto& [from, batch] : small) broadcast_packed(group, batch, from);
}

at::Tensor for_sending(const at::Tensor& tensor) { return tensor.detach().resolve_conj().resolve_neg().contiguous(); }

}  // namespace pipewright
