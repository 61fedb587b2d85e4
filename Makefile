ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

# The docstrings' examples, the methods, and the quickest tests of the layers around them.
QUICK := metriclab $(addprefix tests/,losses mining samplers cli/test_main.py data/test_decoding.py \
	docs/test_links.py evaluation/test_evaluator.py library/test_trainer.py)

.PHONY: train test quick lint docs

train: .venv/installed
	$(BIN)/metriclab train $(ARGS)

test: export PYTHONUTF8 = 1
test: .venv/installed-dev
	$(BIN)/pytest -n 2 $(ARGS)

quick:
	$(MAKE) test ARGS="$(QUICK)"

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
