#pragma once

#include <cstdint>

namespace pipewright {

// This is the part of an operator's forward that belongs to matrix products.
struct Arithmetic {
  enum class Kind : uint8_t { kMatmul, kAttention, kConvolution };

  double flops = 0;
  // A device's rate depends on these two; see proto/hardware.proto.
  Kind kind = Kind::kMatmul;
  double size = 0;
};

}  // namespace pipewright
