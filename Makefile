PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-zoo lint docs bench

demo: $(VENV)/.demo
	$(BIN)/python demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "slow and not heavy and not exhaustive"
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "heavy and not exhaustive"

test-zoo: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --dist worksteal -m exhaustive

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python inference/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp per extra, so that each is installed once, and again when the dependencies change.
$(VENV)/.demo $(VENV)/.test $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
