pipewright_folder(PCH torch SOURCES slice.cc)
