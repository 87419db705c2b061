pipewright_test(kernels_test TORCH SOURCES kernels_test.cc tasks_test.cc LINKS pipewright_kernels hwy::hwy)
