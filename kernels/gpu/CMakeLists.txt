pipewright_folder(PCH torch SOURCES checks.cc fusions.cc launcher.cc USES kernels/cpu)
