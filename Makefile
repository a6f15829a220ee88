PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= auto
# One thread a worker, since the workers fill the cores. With worksteal, each takes neighbouring tests, which share
# their fixtures. Bytecode is kept even where the environment forbids it, or each process would compile vtssl again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: install demo lint test quick-test gpu-check docs

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/vtssl demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py

quick-test: install
	$(PYTEST) -m "not slow"

docs: install
	$(BIN)/mkdocs build --strict
