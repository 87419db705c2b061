// The engine works on a module's buffers on the host, where they are known values. So each buffer that the program has
// on a GPU gets a mirror on the CPU. Either side is copied to the other only after it has been written to.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "tensors/write_watch.h"

namespace pipewright {

class BufferMirrors {
 public:
  // Returns the mirror, which has its contents after `pull`.
  at::Tensor add(const at::Tensor& buffer);

  void move_to(at::Device gpu);

  // These bring the mirrors up to date, and the buffers. Only `pull` may wait for the device.
  void pull();
  void push();

  // Between these two calls, each buffer is a labelled alias of its mirror; see device_label.h.
  void stand_in();
  void stand_down();

 private:
  struct Pair {
    at::Tensor buffer;
    at::Tensor mirror;
    WriteWatch buffer_watch;
    WriteWatch mirror_watch;
    at::Tensor real;  // This holds the buffer's own contents while the mirror stands in.
  };

  std::vector<Pair> pairs_;
};

}  // namespace pipewright
