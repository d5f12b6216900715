PYTHON ?= python3
BIN := .venv/bin
# The back ends that this machine must have. A missing one fails the tests.
ifeq ($(shell uname),Linux)
BACKENDS ?= reference,torch,cpu,triton,cuda
else
BACKENDS ?= reference,torch,cpu
endif
GPU_BACKENDS ?= reference,torch,triton,cuda
# Two workers share the cores, so their idle threads must sleep rather than spin.
RUN_TESTS = OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/pytest --backends=$(BACKENDS) -n 2 --dist worksteal

.PHONY: demo docs test pytest test-fast test-slow lint kernels gpu-check gpu-build gpu-tests gpu-sanitizer gpu-benchmarks gpu-measure

demo: .venv/with-mmt kernels
	$(BIN)/mmt demo

# Writes the reference pages from the code, and builds the site in build/site.
docs: .venv/with-dev
	$(BIN)/python -m scripts.reference
	$(BIN)/mkdocs build --strict

# Every kernel on each back end, and every command, without the tests that are slow or long.
# The linters run beside the tests, since the first run of mypy is slow and uses only one core.
test: .venv/with-dev kernels
	$(MAKE) --no-print-directory -j2 lint pytest

pytest:
	$(RUN_TESTS)

# Without emulation, compilers, downloads, or the tests that train many models.
test-fast: BACKENDS = reference,cpu
test-fast: .venv/with-dev kernels
	$(RUN_TESTS) tests/routing tests/translation -m "not (slow or compiles or trains)"

# All that `make test` leaves out.
test-slow: .venv/with-dev kernels
	$(RUN_TESTS) -m slow

# Versions differ in their layout, so only this one is looked for. .ci/run installs it.
CLANG_FORMAT ?= $(shell command -v clang-format-19)
CXX_FILES = $(shell find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu') tests/builds/every_kernel.cpp

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
ifeq ($(CLANG_FORMAT),)
	@echo "Skipped the C++ layout: install clang-format-19, or give its path as CLANG_FORMAT."
else
	$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
endif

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
# After gpu-build, each part can run alone.
OUT ?= gpu-results
WORKERS ?= 16
ALL_SHAPES := --shapes=grid,regions,beam,one,vqa,large,video,base,wide,capsnet,text
ALL_SHAPES := $(ALL_SHAPES),capsnet-layer,mind-layer,mind-one-matrix,text-layer,grid-layer
PYTEST := $(PYTHON) -m pytest -q
COLD := CAPSROUTE_CACHE="$$(mktemp -d)"
gpu-%: SHELL := bash
gpu-%: .SHELLFLAGS := -o pipefail -c

gpu-check: gpu-build gpu-tests gpu-sanitizer gpu-benchmarks

gpu-build:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA GPU'"
	$(PYTHON) setup.py --quiet build_ext --inplace

gpu-tests:
	mkdir -p "$(OUT)"
	$(PYTHON) -m capsroute | tee "$(OUT)/tests.txt"
	OMP_NUM_THREADS=2 $(PYTEST) tests/routing --backends=$(GPU_BACKENDS) -n $(WORKERS) | tee -a "$(OUT)/tests.txt"

gpu-sanitizer:
	mkdir -p "$(OUT)"
	$(PYTEST) tests/builds/test_compute_sanitizer.py --backends=$(GPU_BACKENDS) -n 6 | tee "$(OUT)/sanitizer.txt"

# The first, untimed pass compiles the baselines in parallel, into PyTorch's cache. Each pass
# starts without times, as a new user does, and takes none that were measured on a crowded card.
gpu-benchmarks:
	mkdir -p "$(OUT)"
	$(COLD) $(PYTEST) benchmarks $(ALL_SHAPES) --benchmark-disable -n $(WORKERS)
	$(COLD) $(PYTEST) benchmarks $(ALL_SHAPES) --results="$(OUT)" | tee "$(OUT)/benchmarks.txt"
	$(COLD) $(PYTEST) benchmarks --shapes=grid,regions,beam,one --eager --results="$(OUT)" | tee -a "$(OUT)/benchmarks.txt"

# Three calls of under ten minutes each. CALL=1 runs one of them, and PARTS="check tune" some parts.
gpu-measure:
	$(PYTHON) -m benchmarks.gpu $(PARTS) $(CALL:%=--call=%) --out="$(OUT)" --workers=$(WORKERS)
