// A row program is printed as CUDA C++, which includes no header.
//
// A team of threads takes a row at a time. Each thread holds its share of every value in registers, in packs of eight
// columns that move with 16-byte accesses. So the code is as straight as the program, and reads each input once.
//
// Dtypes are fixed in the text. Widths and constants are arguments, so that a new sequence length needs no new kernel.
#pragma once

#include <string>
#include <vector>

#include "kernels/rows/launch.h"

namespace pipewright::kernels::gpu {

// With a reduction, a whole row must fit the registers of one block.
inline constexpr int kWidestReduction = 16384;
inline constexpr char kKernelName[] = "row_program";

class CudaSource {
 public:
  struct Grid {
    unsigned blocks;
    unsigned threads;
    std::vector<int64_t> argument;  // These are the bytes of the kernel's one argument.
  };

  explicit CudaSource(const rows::Program& program);

  const std::string& text() const { return text_; }
  Grid grid_for(const rows::Launch& launch) const;

 private:
  std::string text_;
  std::vector<int32_t> literals_;
  int seeds_ = 1;  // C++ has no empty arrays.
  int64_t team_;
  bool is_block_a_team_ = false;
};

}  // namespace pipewright::kernels::gpu
