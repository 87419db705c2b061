pipewright_program(docs_snippets TORCH SOURCES snippets.cc LINKS pipewright pipewright_models)
