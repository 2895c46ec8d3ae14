PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
OLDEST := .venv/oldest
OLDEST_TESTS := $(addprefix tests/openattn/test_,commands.py documents.py files.py inference.py properties.py \
  attn_implementation.py families.py masks.py origin.py saving.py)
NEWEST := .venv/triton-3.9
NEWEST_TESTS := $(wildcard tests/*/test_*kernel*.py tests/*/test_compilation.py) tests/openattn/test_slots.py \
  tests/sinksparse/operators/test_selection.py

.PHONY: demo test test-oldest test-newest lint sanitize vbench

demo: .venv/.installed
	$(BIN)/sinksparse demo --force
	$(BIN)/openattn demo

test: .venv/.dev-installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not similar_card"

# With the oldest supported transformers ahead of the newest on the path. Its Hub client lacks the newer one's plugin.
test-oldest: .venv/.dev-installed
	test -d $(OLDEST) || $(PIP) --target $(OLDEST) --no-warn-conflicts transformers==5.17.0
	PYTHONPATH=$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -p xdist.plugin -n 2 --dist worksteal \
	  $(OLDEST_TESTS) tests/test_examples.py

# The kernels, interpreted and compiled, under the newest Triton.
test-newest: .venv/.dev-installed
	test -d $(NEWEST) || $(PIP) --target $(NEWEST) --no-deps triton==3.9.0
	PYTHONPATH=$(NEWEST) $(BIN)/python -m pytest -n 2 --dist worksteal $(NEWEST_TESTS)

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It needs a GPU, and compute-sanitizer from the CUDA toolkit. With no caching, each tensor is an allocation of its own.
sanitize: .venv/.dev-installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --padding 4096 \
	  $(BIN)/python -m tests.ragged_launches

# VBench pins libraries that this project can't use, so it gets an environment of its own, of about 7 GB. Two of its
# dimensions import pkg_resources, which later releases of setuptools lack.
vbench:
	$(PYTHON) -m venv .venv-vbench
	.venv-vbench/bin/python -m pip install --quiet vbench==0.1.5 torch==2.14.1 torchvision==0.29.1 setuptools==80.9.0

.venv/.installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(PIP) --constraint constraints.txt --editable .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(PIP) --constraint constraints.txt --editable ".[dev]"
	touch $@
