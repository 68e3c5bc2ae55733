# Each target does all the set-up that it needs: a virtual environment, pinned packages, a build.

PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON := $(shell command -v $(PYTHON))
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Keeps JAX from probing for cloud hardware.
export JAX_PLATFORMS ?= cpu

WERROR := $(if $(CI),ON,OFF)
CXX_FILES := $(shell find src bench tests examples -name '*.cpp' -o -name '*.h')
# The benchmarks, tests and examples compile these themselves, so the build has no commands for them.
LOOSE_CXX_FILES := $(filter-out src/%,$(CXX_FILES))
# What the build compiles. Some folders are joined into one file each, and those take longest.
BUILT_CXX_FILES = $(sort $(patsubst $(CURDIR)/%,%,$(shell $(BIN)/python -c "import json; \
	print(*(unit['file'] for unit in json.load(open('build/compile_commands.json'))))")))
CXX_LINTS = $(addprefix tidy-built/,$(filter-out %pch.hxx.cxx,$(BUILT_CXX_FILES))) \
	$(addprefix tidy/,$(LOOSE_CXX_FILES))
CUDA_FILES := $(shell find examples -name '*.cu')
BUILD_INPUTS := $(shell find src cmake -not -path "*/__pycache__*") CMakeLists.txt pyproject.toml
# The editable install lists the Python modules, so a new one calls for another.
PYTHON_FOLDERS := $(shell find python -type d -not -name __pycache__)

.PHONY: build demo test test-everything conformance sweep sanitize catalogue fuzz lint lint-quickly format bench gpu compile-for-gpu check-install check-versions clean

build: .venv/built-werror-$(WERROR)

.venv/packages: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

.venv/cuda: .venv/packages tests/gpu/requirements.txt
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ -r tests/gpu/requirements.txt
	touch $@

.venv/built-werror-%: .venv/packages $(BUILD_INPUTS) $(PYTHON_FOLDERS)
	@echo "Building the extension. The first build takes a few minutes."
	CMAKE_BUILD_PARALLEL_LEVEL=$${CMAKE_BUILD_PARALLEL_LEVEL:-$$(nproc)} \
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . \
		--config-settings=build-dir=build --config-settings=cmake.define.WHOLEOP_WERROR=$*
	rm -f .venv/built-*
	touch $@

demo: build
	$(BIN)/python examples/finetune.py $(ARGS)

test-everything: export TESTS_EVERYTHING = 1
test test-everything: build .venv/cuda
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 $(ARGS)

conformance: build
	$(BIN)/python tests/conformance/run.py $(ARGS)

sweep: build
	$(BIN)/python tests/models/sweep.py $(ARGS)

sanitize: .venv/cuda
	tests/sanitize.sh $(ARGS)

catalogue: build
	$(BIN)/python tests/ops/update_examples.py
	$(BIN)/wholeop ops > docs/reference/composites.md
	$(BIN)/wholeop ops --spec > docs/reference/specification.md

fuzz:
	tests/fuzz/run.sh $(ARGS)

# It uses the packages that $(PYTHON) has, since a machine with a GPU may have no network.
gpu:
	$(GPU_PYTHON) tools/gpu.py $(ARGS)

compile-for-gpu: build .venv/cuda
	PYTHONPATH=tests $(BIN)/python -m gpu.figures

bench: build
	$(BIN)/python bench/run.py $(ARGS)

lint: build
	@$(MAKE) --no-print-directory --keep-going --jobs=$$(nproc) lint-quickly $(CXX_LINTS)

lint-quickly:
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run -Werror $(CXX_FILES) $(CUDA_FILES)

tidy-built/%:
	@$(BIN)/clang-tidy --quiet -p build --extra-arg=-Wno-ignored-gch $*

tidy/%:
	@$(BIN)/clang-tidy --quiet $* -- -x c++ -std=c++20 -Isrc \
		-Wno-pragma-once-outside-header -isystem $$(echo .venv/lib/*/site-packages/torch/include) \
		-isystem $$(echo .venv/lib/*/site-packages/jaxlib/include)

format: .venv/packages
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES) $(CUDA_FILES)

check-install:
	PYTHON=$(PYTHON) tests/check_install.sh

check-versions:
	tests/check_versions.sh python3.11 2.14.1 0.10.2 $(ARGS)
	tests/check_versions.sh python3.13 2.16.0 0.12.2 $(ARGS)

clean:
	rm -rf build .venv/built-*
