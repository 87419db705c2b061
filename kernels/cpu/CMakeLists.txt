pipewright_folder(
  SOURCES channel_rows.cc dropout_rows.cc row_interpreter.cc softmax_rows.cc transpose.cc
  USES kernels/rows
  LINKS hwy::hwy)
# Beside the baseline, x86 gets code for AVX2 and for AVX-512. The other targets would add only to the build's time.
target_compile_definitions(pipewright_kernels_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")
