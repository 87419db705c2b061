pipewright_folder(PCH base SOURCES builder.cc derivative.cc program.cc)
