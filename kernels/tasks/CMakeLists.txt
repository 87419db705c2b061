pipewright_folder(TORCH SOURCES checks.cc fusions.cc launcher.cc USES kernels/cpu)
