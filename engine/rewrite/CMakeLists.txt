pipewright_folder(TORCH SOURCES passes.cc split_backward.cc USES tracer)
