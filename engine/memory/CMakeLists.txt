pipewright_folder(TORCH SOURCES allocator.cc device_memory.cc)
