pipewright_test(kernels_test PCH nn_test SOURCES kernels_test.cc gpu_kernels_test.cc LINKS pipewright_kernels hwy::hwy)

# Products take another route on a processor without AVX-512.
add_test(NAME kernels_test_avx2 COMMAND kernels_test)
set_tests_properties(kernels_test_avx2 PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2 TIMEOUT 300)
