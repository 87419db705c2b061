#include "tensors/buffer_mirrors.h"

#include <ATen/ATen.h>

#include "tensors/device_label.h"
#include "tensors/tensor_type.h"
#include "tensors/transfers.h"

namespace pipewright {

at::Tensor BufferMirrors::add(const at::Tensor& buffer) { return pairs_.emplace_back(buffer, at::empty({0})).mirror; }

void BufferMirrors::move_to(at::Device gpu) {
  for (const Pair& pair : pairs_) {
    if (pair.buffer.device() != gpu) replace_contents(pair.buffer, pair.buffer.detach().to(gpu));
  }
}

void BufferMirrors::pull() {
  std::vector<at::Tensor> fresh(pairs_.size());
  std::vector<at::Tensor*> wanted;
  for (size_t i = 0; const Pair& pair : pairs_) {
    if (!pair.buffer_watch.vouches_for(pair.buffer) || !pair.mirror_watch.is_unwritten())
      *wanted.emplace_back(&fresh[i]) = pair.buffer.detach();
    ++i;
  }
  download(wanted);
  for (const at::Tensor* contents : wanted) {
    Pair& pair = pairs_[contents - fresh.data()];
    replace_contents(pair.mirror, *contents);
    pair.buffer_watch = WriteWatch(pair.buffer);
    pair.mirror_watch = WriteWatch(pair.mirror);
  }
}

void BufferMirrors::push() {
  for (Pair& pair : pairs_) {
    if (pair.mirror_watch.is_unwritten()) continue;
    const at::Tensor contents = upload(pair.mirror, pair.buffer.device());
    const bool fits = pair.buffer.is_non_overlapping_and_dense() && pair.buffer.sizes() == contents.sizes();
    fits ? void(pair.buffer.detach().copy_(contents)) : replace_contents(pair.buffer, contents);
    pair.buffer_watch = WriteWatch(pair.buffer);
    pair.mirror_watch = WriteWatch(pair.mirror);
  }
}

void BufferMirrors::stand_in() {
  for (Pair& pair : pairs_) {
    pair.real = pair.buffer.tensor_data();
    replace_contents(pair.buffer, pair.mirror);
    set_label(pair.buffer, pair.real.device());
  }
}

void BufferMirrors::stand_down() {
  for (Pair& pair : pairs_) replace_contents(pair.buffer, std::exchange(pair.real, {}));
}

}  // namespace pipewright
