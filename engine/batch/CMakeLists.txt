pipewright_folder(TORCH SOURCES slice.cc)
