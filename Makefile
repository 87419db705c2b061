# Thin wrappers around the `default` CMake preset. Each first creates the dependencies in .deps/ if they are missing.

PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
BUILD := build/default
CALLERS_PATH := $(PATH)
export PATH := $(CURDIR)/.deps/env/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/$(BUILD)/python
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CTEST_PARALLEL_LEVEL := 2

.PHONY: all demo python test test-bench test-hub test-root test-spark test-sanitized fuzz lint lint-all
.PHONY: install package wheel test-architectures test-packages test-gcc
.PHONY: cuda cuda-sources test-gpu bench bench-ablation bench-host bench-large bench-planner bench-parts bench-saving
.PHONY: bench-clusters bench-layouts bench-negatives bench-recomputing
.NOTPARALLEL:

all: $(BUILD)/build.ninja
	cmake --build --preset default

# Trains a small GPT-2 on two ranks, on DATA or else on the project's own text.
demo: $(BUILD)/build.ninja
	cmake --build --preset default --target pipewright_command
	@find README.md docs include ir tracer passes partitioner scheduler engine launcher cli -type f | sort | xargs cat >build/demo.txt
	$(BUILD)/bin/pipewright train -n 2 --model gpt2-tiny --data "$(or $(DATA),build/demo.txt)" --steps 600

test: python all
	ctest --preset default

# The Python package, in $(BUILD)/python. To install it, use pip.
python: .deps/environment-dev.done $(BUILD)/build.ninja
	@grep -q PIPEWRIGHT_PYTHON:BOOL=ON $(BUILD)/CMakeCache.txt || cmake --preset default -DPIPEWRIGHT_PYTHON=ON
	cmake --build --preset default --target pipewright_python

# The same under the address and undefined-behaviour sanitizers.
test-sanitized: .deps/environment-dev.done
	cmake --preset sanitized
	cmake --build --preset sanitized
	ctest --preset sanitized

# The C++ tests, built by GCC with warnings as errors.
test-gcc: .deps/environment.done
	cmake --preset gcc
	cmake --build --preset gcc
	ctest --preset gcc

# ARGS go to the race: make bench ARGS="--workloads deep --rounds 3"
bench: race-programs
	python -m bench.race $(ARGS)

bench-ablation: race-programs
	python -m bench.race.ablation $(ARGS)

bench-planner: race-programs
	python -m bench.race.planner $(ARGS)

bench-layouts: race-programs
	python -m bench.race.layouts $(ARGS)

bench-clusters: race-programs
	python -m bench.clusters

bench-large: .deps/environment-dev.done all
	python -m bench.large $(ARGS)

bench-host: python
	python -m bench.host

bench-negatives: python
	python -m bench.negatives

bench-recomputing: python
	python -m bench.recomputing

bench-saving: python
	python -m bench.saving $(ARGS)

bench-parts: all
	$(BUILD)/bin/bench_parts $(ARGS)
	$(BUILD)/bin/pipewright launch -n 2 -- $(BUILD)/bin/bench_overhead

test-bench: race-programs
	python -m unittest discover --start-directory tests/bench

# These take long, or need three builds of their own, root, or Spark.
test-spark: .deps/environment-spark.done
test-architectures test-packages test-root test-spark: test-%: python all
	pytest -s tests/$*

# This needs the Hugging Face hub, and runs with the latest releases of the libraries that users train with.
test-hub: python all .deps/hub.done
	.deps/hub/bin/python -m pytest -s tests/hub

# fastai brings PyPI's torchvision, which does not load beside conda's PyTorch.
.deps/hub.done: third_party/requirements-hub.txt .deps/environment-dev.done
	python -m venv --system-site-packages .deps/hub
	.deps/hub/bin/pip install --quiet --upgrade "$$(pip list --format=freeze | grep ^torch==)" --requirement $<
	.deps/hub/bin/pip uninstall --quiet --yes torchvision
	@touch $@

# Builds with CUDA and NCCL, and runs that build's CPU tests. It needs no GPU.
cuda: build/cuda/build.ninja
	cmake --build --preset cuda
	ctest --preset cuda

# Compiles just the files that a CPU build leaves out.
cuda-sources: build/cuda/build.ninja
	.deps/cuda/bin/ninja -C build/cuda pipewright_kernels_cuda $(CURDIR)/engine/device/cuda.cc^

test-gpu: build/cuda/build.ninja .deps/cuda-python.done
	cmake --build --preset cuda
	tests/gpu/run.sh build/cuda

build/cuda/build.ninja: CMakePresets.json | .deps/cuda.done
	.deps/cuda/bin/cmake --preset cuda
	@touch $@

cuda cuda-sources test-gpu: export PATH := $(CURDIR)/.deps/cuda/bin:$(PATH)
.deps/cuda-python.done: .deps/cuda.done
.deps/cuda.done .deps/cuda-python.done: .deps/%.done: third_party/environment-%.yml
	@CONDA_OVERRIDE_CUDA=13.0 third_party/install-environment.sh $< .deps/cuda
	@touch $@

# Each of the FUZZERS runs for SECONDS.
FUZZERS ?= $(notdir $(wildcard tests/fuzz/seeds/*))
SECONDS ?= 600
fuzz: .deps/environment-dev.done $(BUILD)/build.ninja
	cmake --build --preset default --target fuzzers
	for name in $(FUZZERS); do \
	  mkdir -p build/fuzz/$$name && $(BUILD)/bin/$${name}_fuzzer -max_total_time=$(SECONDS) -timeout=5 \
	    -artifact_prefix=build/fuzz/ build/fuzz/$$name tests/fuzz/seeds/$$name || exit; \
	done

.PHONY: race-programs
race-programs: python
	cmake --build --preset default --target pipewright_command race_worker race_fma_peak

sources = $(wildcard $(shell git ls-files --cached --others --exclude-standard -- $(1)))

# clang-tidy skips what tools/tidy-passed.txt records as clean, and updates that record. lint-all skips nothing.
lint lint-all: python
	@git rev-parse --is-inside-work-tree >/dev/null
	@echo clang-format; clang-format --dry-run --Werror $(call sources,'*.h' '*.cc' '*.cuh' '*.cu')
	@echo unique names; python tools/unique_names.py $(call sources,'*.h' '*.cc' '*.cuh' '*.cu')
	ruff format --check
	ruff check
	mypy $(call sources,'*.py' '*.pyi' ':!tests')
	python tools/tidy.py --jobs $(JOBS) $(if $(filter lint-all,$@),--all)

install: $(BUILD)/build.ninja
	cmake --build --preset default --target pipewright_command
	cmake --install $(BUILD) --prefix "$(PREFIX)"

# $(BUILD)/pipewright-VERSION-Linux.tar.gz
package: all
	cd $(BUILD) && cpack

# A wheel in dist/ that carries its own libraries, for one PYTHON and one version of pip's TORCH.
PYTHON ?= python3
TORCH ?= $(shell sed -n 's/^  - libtorch=\([0-9.]*\).*/\1/p' third_party/environment.yml)
wheel: export PATH := $(CALLERS_PATH)
wheel: export PYTHONPATH :=
wheel: .deps/wheel.done
	venv=build/wheel/$$("$(PYTHON)" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')-torch-$(TORCH) && \
	  { test -x $$venv/bin/pip || "$(PYTHON)" -m venv $$venv; } && \
	  $$venv/bin/pip install --quiet torch==$(TORCH) --requirement third_party/requirements-wheel.txt && \
	  $$venv/bin/python tools/build_wheel.py .deps/wheel $$venv/build dist

.deps/wheel.done: third_party/environment-wheel.yml
	@CONDA_OVERRIDE_CUDA=13.0 third_party/install-environment.sh $< .deps/wheel
	@touch $@

$(BUILD)/build.ninja: CMakePresets.json | .deps/environment.done
	cmake --preset default
	@touch $@

.deps/environment-dev.done: .deps/environment.done
.deps/environment-spark.done: .deps/environment-dev.done
.deps/%.done: third_party/%.yml
	@third_party/install-environment.sh $< .deps/env
	@touch $@
