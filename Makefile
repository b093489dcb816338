PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo test test-all lint docs bench

demo: .venv/installed
	$(BIN)/fdecode generate "Explain in three sentences why the sky is blue."

# Checking shapes at run time would double the laws' time.
test: .venv/installed
	$(PYTEST) -m "not slow" --ignore tests/laws
	FDECODE_CHECK_SHAPES=0 $(PYTEST) tests/laws

test-all: .venv/installed
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build --strict

bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m bench

# torch goes in first and alone, so that no other package chooses its version.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
