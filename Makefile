MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
COMPILATION_CONFIG ?= {"compile_sizes": [1], "compile_ranges_endpoints": [256]}
# A version or an interpreter, as uv takes them.
PYTHON ?= $(shell cat .python-version)
SELECT ?= not slow

VENV := .venv
UV := .uv/bin/uv
# To use an environment that already has everything, pass BIN=ITS/bin INSTALLED=
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -q -m '$(SELECT)'
# Triton chooses its interpreter at import, so those tests need a process of their own.
INTERPRETED := TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
GPU_TESTS := tests/kernels/cuda tests/cuda/engine tests/engine

export VLLM_NO_USAGE_STATS := 1
export VLLM_HOST_IP := 127.0.0.1
# vLLM looks for tools such as ninja on the path.
export PATH := $(abspath $(BIN)):$(PATH)
# Without bytecode files, each new process spends ten seconds more on importing vLLM.
unexport PYTHONDONTWRITEBYTECODE
# Passed through the environment, so that the shell never parses them.
export MODEL PORT COMPILATION_CONFIG

.PHONY: serve lint bench bench-gpu test test-with-engines test-without-engines test-unit
.PHONY: test-kernels test-cuda test-npu test-all test-oldest-python test-gpu

serve: $(INSTALLED)
	$(BIN)/vllm serve "$$MODEL" --host 127.0.0.1 --port "$$PORT" \
		--compilation-config "$$COMPILATION_CONFIG"

# The suites that start no engine run beside the others. When they finish, test-cuda takes their
# job, beside the longer test-npu.
test: $(INSTALLED)
	$(MAKE) --jobs 2 --output-sync test-with-engines test-without-engines

test-with-engines: $(INSTALLED)
	$(PYTEST) tests/engine tests/distributed
	$(MAKE) test-npu test-cuda

test-without-engines: $(INSTALLED)
	$(PYTEST) tests/unit tests/contract tests/integration tests/cpu tests/cuda/host
	$(MAKE) test-kernels

test-unit: $(INSTALLED)
	$(PYTEST) tests/unit

test-kernels: $(INSTALLED)
	$(INTERPRETED) $(PYTEST) tests/kernels

test-cuda: $(INSTALLED)
	$(INTERPRETED) $(PYTEST) tests/cuda/engine

# The real torch_npu on a fake CANN. On an Ascend machine, run pytest alone instead.
test-npu: $(INSTALLED)
	$(BIN)/python -m tests.npu.fake_cann $(PYTEST) tests/npu tests/unit/test_features.py

test-all:
	$(MAKE) test SELECT=
	$(MAKE) test-oldest-python VENV=.venv-3.12 PYTHON=3.12

test-oldest-python: $(INSTALLED)
	$(PYTEST) tests/engine/steps/test_step_selection.py::TestOneEngine

# Includes the slow CUDA tests. The engines are small, so they share the GPU.
test-gpu: $(INSTALLED)
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/python -m pytest -q --numprocesses auto --dist worksteal \
		-m '' -k '(cuda or not slow) and not cli' $(GPU_TESTS) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED)
	$(BIN)/vllm-splice bench "$$MODEL" $(ARGS)

bench-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# From the root directory, because pyenv would follow .python-version, which it may not have.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# uv prefers an installed interpreter, and downloads one otherwise. pyenv's shims hide all of its
# interpreters but the selected one, so their directories are added to the path.
$(VENV)/pyvenv.cfg: .python-version | $(UV)
	PATH="$$PATH$$(printf ':%s' "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/*/bin)" \
		$(UV) venv --clear --python-preference system --python "$(PYTHON)" $(VENV)

$(VENV)/.installed: $(VENV)/pyvenv.cfg pyproject.toml setup.py $(shell find csrc -type f) | $(UV)
	$(UV) pip install --python $(VENV) --reinstall-package vllm-splice --editable '.[dev]'
	touch $@
