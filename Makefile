PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint sanitize vbench

demo: $(INSTALLED)
	$(BIN)/sinksparse demo --force
	$(BIN)/openattn demo

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It needs a GPU, and compute-sanitizer from the CUDA toolkit. With no caching, each tensor is an allocation of its own.
sanitize: $(INSTALLED)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --padding 4096 $(BIN)/python -m tests.ragged_launches

# VBench pins libraries that this project can't use, so it gets an environment of its own, of about 7 GB.
vbench:
	$(PYTHON) -m venv .venv-vbench
	.venv-vbench/bin/python -m pip install --quiet vbench==0.1.5 torch==2.14.1 torchvision==0.29.1

$(INSTALLED): pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
