# Thin wrappers around the `default` CMake preset. Each first creates the dependencies in .deps/ if they are missing.

PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
BUILD := build/default
export PATH := $(CURDIR)/.deps/env/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: all demo test bench lint install
.NOTPARALLEL:

all: $(BUILD)/build.ninja
	cmake --build --preset default

test: all
	ctest --preset default

install: $(BUILD)/build.ninja
	cmake --build --preset default --target pipewright_command
	cmake --install $(BUILD) --prefix "$(PREFIX)"

$(BUILD)/build.ninja: CMakePresets.json | .deps/environment.done
	cmake --preset default
	@touch $@

.deps/environment-dev.done: .deps/environment.done
.deps/%.done: third_party/%.yml
	@third_party/install-environment.sh $< .deps/env
	@touch $@
