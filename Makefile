ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

# The layers that train little or nothing, and one way through each of the others.
QUICK := metriclab $(addprefix tests/,cache data evaluation losses mining reports samplers \
	cli/test_main.py cli/test_train.py docs/test_links.py library/test_trainer.py serving/test_search.py)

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
