# By default, the first Python that is fit for MLX.
PYTHON ?=
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench venv

demo: $(VENV)/.has-all
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.has-test
	sh tests/install_tools.sh $(BIN)/python
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# One stamp for each extra, so that the demo does not wait for what only the tests need.
$(VENV)/.has-%: pyproject.toml | venv
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

venv:
	@sh .ci/make-venv $(VENV) $(PYTHON)
