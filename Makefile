PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable
PYTEST_FLAGS := --quiet --numprocesses auto --maxprocesses 4
PYTEST := $(BIN)/python -m pytest $(PYTEST_FLAGS)

# Most of PyTorch is never imported, so it is compiled to bytecode on use, which must then be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-rest test-promises test-compiler lint constraints

demo: $(VENV)/.has-jaxpar
	$(BIN)/python -m experiments digits --devices 4

test: $(VENV)/.has-tools
	$(PYTEST) -m "not (external or slow or compiler)"

test-rest: $(VENV)/.has-references
	$(PYTEST) -m "(external or (slow and not promise)) and not compiler"

# An empty XLA_FLAGS gives the compiler that users get; tests/conftest.py otherwise turns its optimiser off.
test-promises: $(VENV)/.has-tools
	XLA_FLAGS= $(PYTEST) -m "promise and not (external or compiler)"

test-compiler: $(VENV)/.has-plan
	JAXPAR_REQUIRE_COMPILER=1 $(PYTEST) -m "compiler"

lint: $(VENV)/.has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# PyTorch is pinned where it is installed, since its builds for CPUs and GPUs need other packages.
constraints:
	echo torch | uv pip compile pyproject.toml --excludes - --universal --python-version 3.11 --no-header --no-annotate --quiet \
		--extra dev --extra hub --extra video --extra regions --extra shards --extra plan --extra references \
		--extra wandb --extra mlflow --extra meteor --extra dicom --output-file constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxpar needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-jaxpar: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.has-tools: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,hub,video,regions,shards,dicom]"
	touch $@ $(VENV)/.has-jaxpar

$(VENV)/.has-references: $(VENV)/.has-tools
	$(INSTALL) ".[references,wandb,mlflow]" torch==2.13.0 --no-compile
	touch $@

$(VENV)/.has-plan: $(VENV)/.has-tools
	$(INSTALL) ".[plan]"
	touch $@
