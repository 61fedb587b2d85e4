ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

.PHONY: train test lint docs

train: .venv/installed
	$(BIN)/metriclab train $(ARGS)

test: export PYTHONUTF8 = 1
test: .venv/installed-dev
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: export PYTHONUTF8 = 1
docs: .venv/installed-dev
	$(BIN)/zensical build --strict --clean

$(BIN)/activate:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/activate
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/activate
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/installed
