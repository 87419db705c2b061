pipewright_test(kernels_test PCH nn_test SOURCES kernels_test.cc tasks_test.cc LINKS pipewright_kernels hwy::hwy)
