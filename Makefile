PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint lowest gpu-check

run: .venv/.all
	$(BIN)/sparsecal run --sparsity 0.5

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In the Python that is active, since .venv pins torch. It needs a CUDA build of torch, this package
# with its triton and offload extras, pytest, pytest-xdist and hypothesis.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(FLAGS)

# The quick tests, on the lowest version of each dependency that pyproject.toml allows. torch stays
# as in constraints.txt, since another build is gigabytes; `make lowest KEEP=` lowers it too.
LOWEST ?= .venv-lowest
KEEP ?= constraints.txt
QUICK ?= tests/cli tests/data tests/engine tests/hf/test_checkpoints.py tests/jit tests/onnx_export tests/report tests/run tests/test_release.py
lowest:
	test -x $(LOWEST)/bin/pip || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python .ci/lowest.py $(KEEP) > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/pins.txt --editable ".[test]"
	$(LOWEST)/bin/pytest $(QUICK)

# .venv/.EXTRA marks that the package is installed with that extra.
.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
