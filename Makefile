# By default, the first Python that MLX supports.
PYTHON ?=
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test test-all lint bench venv

demo: $(VENV)/.has-all
	$(BIN)/python examples/quickstart.py

# Needs only Python and pip.
test: $(VENV)/.has-test
	$(PYTEST) -m "not slow and not external" $(ARGS)

# Also installs browsers, llama.cpp, Ollama and Open MPI, with apt and micromamba or Homebrew.
test-all: $(VENV)/.has-test-all
	sh tests/install_tools.sh $(BIN)/python
	$(PYTEST) $(ARGS)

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
