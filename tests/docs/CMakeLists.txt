pipewright_program(docs_snippets PCH nn_test SOURCES snippets.cc LINKS pipewright pipewright_models)
