PYTHON ?= python3
BIN := .venv/bin
# The back ends that this machine must have. A missing one fails the tests.
BACKENDS ?= $(if $(filter Linux,$(shell uname)),reference$(,)cpu$(,)triton,reference$(,)cpu)
GPU_BACKENDS ?= reference,triton
, := ,

.PHONY: demo test test-slow lint kernels gpu-check gpu-build gpu-tests gpu-benchmarks

demo: .venv/with-mmt kernels
	$(BIN)/mmt demo

test: lint kernels
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/pytest --backends=$(BACKENDS) -n 2 --dist worksteal

test-slow: .venv/with-dev kernels
	$(BIN)/pytest --backends=$(BACKENDS) -m slow

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Without build isolation, so that ninja rebuilds only what has changed.
.venv/with-tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "setuptools>=77" "pybind11>=2.13" "ninja>=1.11"
	touch $@

.venv/with-mmt .venv/with-dev: .venv/with-%: pyproject.toml .venv/with-tools
	$(BIN)/pip install --no-build-isolation --editable ".[$*]"
	touch $@

kernels: .venv/with-tools
	$(BIN)/python setup.py --quiet build_ext --inplace

# On a GPU machine, with the PyTorch that it has and no network: make gpu-check OUT=folder
OUT ?= gpu-results
GPU_RUN = mkdir -p "$(OUT)" && bash -o pipefail -c

gpu-check: gpu-build gpu-tests gpu-benchmarks

gpu-build:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA GPU'"
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(GPU_RUN) '$(PYTHON) -m capsroute | tee "$(OUT)/backends.txt"'

gpu-tests:
	$(GPU_RUN) '$(PYTHON) -m pytest tests/routing --backends=$(GPU_BACKENDS) | tee "$(OUT)/tests.txt"'

gpu-benchmarks:
	$(GPU_RUN) '$(PYTHON) -m pytest benchmarks --device=cuda --results="$(OUT)" | tee "$(OUT)/benchmarks.txt"'
