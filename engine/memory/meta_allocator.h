// Meta tensors have no memory. This counts the bytes that they would have had, so that a trial can run without any.
#pragma once

#include <cstdint>

namespace pipewright {

// Only tensors that are made after the first of these calls count.
int64_t bytes_in_meta_tensors();
int64_t peak_of_meta_tensors();
void reset_peak_of_meta_tensors();

}  // namespace pipewright
