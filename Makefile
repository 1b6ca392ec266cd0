PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/.all
	$(BIN)/sparsecal run --sparsity 0.5

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# .venv/.EXTRA marks that the package is installed with that extra.
.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
