pipewright_folder(PCH torch SOURCES allocator.cc device_memory.cc meta_allocator.cc)
