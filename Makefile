PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4

# Most of PyTorch is never imported, so it is compiled to bytecode on use, which must then be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-rest test-exhaustive lint constraints

demo: $(VENV)/.has-jaxpar
	$(BIN)/python -m experiments digits --devices 4

test: $(VENV)/.has-tools
	$(PYTEST) -m "not (external or slow or exhaustive)"

test-rest: $(VENV)/.has-references
	$(PYTEST) -m "(external or slow) and not exhaustive"

test-exhaustive: $(VENV)/.has-tools
	$(PYTEST) -m exhaustive

lint: $(VENV)/.has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

constraints:
	uv pip compile pyproject.toml --universal --python-version 3.11 --no-header --no-annotate --quiet \
		--extra dev --extra hub --extra video --extra regions --extra shards --extra plan --extra references \
		--output-file constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxpar needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-jaxpar: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.has-tools: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,hub,video,regions,shards]"
	touch $@ $(VENV)/.has-jaxpar

$(VENV)/.has-references: $(VENV)/.has-tools
	$(INSTALL) ".[references]" torch==2.13.0 --no-compile
	touch $@
