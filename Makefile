PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
# Bytecode is left to the first import, since most of what is installed is never imported. Many container images
# tell Python not to keep it, and every process would then compile torch again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test test-all test-oldest census lint docs bench gpu-check

demo: .venv/hf
	$(BIN)/fdecode generate "Explain in three sentences why the sky is blue."

test: .venv/dev
	$(PYTEST) -m "not slow"

test-all: .venv/recipes
	CHECK_ALL_SHAPES=1 $(PYTEST)

test-oldest: build/oldest/installed
	build/oldest/bin/pytest -q -n 2 --dist worksteal -m "not slow"

census: .venv/dev
	$(BIN)/python -m tests.census

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror fdecode/tuning/native/*.h fdecode/tuning/native/*.cpp
	$(BIN)/pyright
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/mkdocs build --strict

bench: .venv/bench
	$(BIN)/python -m bench

# It installs nothing, so that it runs on a GPU machine as that is, with no network.
gpu-check:
	HF_HUB_OFFLINE=1 $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(BIN)/python,$(PYTHON)) -m bench.gpu $(if $(DEVICE),--device $(DEVICE)) $(ONLY)

# Each of these files marks that the extra of its name is installed.
.venv/hf .venv/dev .venv/recipes .venv/bench: .venv/torch pyproject.toml
	$(INSTALL) --editable ".[$(@F)]"
	touch $@

# A second environment, with the oldest version of everything that pyproject.toml allows.
build/oldest/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PYTHON) tests/floors.py > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/floors.txt --editable ".[dev]"
	touch $@

# torch goes in first and alone, so that no other package chooses its version.
.venv/torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "fdecode needs Python 3.11 or later, and $(PYTHON) is %d.%d. Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12" % sys.version_info[:2])'
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	touch $@
