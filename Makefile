PYTHON ?= python3
# A second environment: make test PYTHON=python3.12 VENV=.venv-3.12
VENV := .venv
CONSTRAINTS := constraints.txt
TRL := trl==1.20.0
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable

.PHONY: quickstart test test-all test-oldest lint format docs surface dist benchmark gpu-check

# Overrides go in ARGS: make quickstart ARGS="train.seed=1 train.output_dir=runs/seed1"
quickstart: $(VENV)/.base
	$(BIN)/thinkrl train --config configs/algos/grpo.yaml $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(if $(COVERAGE),--cov) $(ARGS)
	$(if $(COVERAGE),$(BIN)/coverage report --include "thinkrl/algorithms/*" --fail-under 98)

test-all:
	THINKRL_TEST_ALL=1 $(MAKE) test

test-oldest: build/oldest.txt
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=$<

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/bandit --quiet --recursive thinkrl
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# From nothing each time, as Sphinx does not repeat the warnings of a page that it has cached.
docs: $(VENV)/.dev
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs

surface: $(VENV)/.dev
	$(BIN)/python -m tests.test_release.surface

dist: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m build --no-isolation

benchmark: $(VENV)/.base
	$(BIN)/python benchmarks/compare.py $(ARGS)

gpu-check: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

# The lower bounds of torch and transformers. pip chooses the libraries whose versions follow theirs.
build/oldest.txt: pyproject.toml constraints.txt
	@mkdir -p build
	grep -Ev '^(#|(datasets|huggingface-hub|tokenizers|torch|transformers)==)' constraints.txt > $@
	sed -En 's/^ *"(torch|transformers)>=([0-9.]+).*/\1==\2/p' pyproject.toml >> $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"ThinkRL needs Python 3.11 or newer. Name one: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	@echo "Installing ThinkRL into $(VENV); the first time takes a few minutes."
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	@echo "Installing ThinkRL and its development tools into $(VENV)."
	@# Compiling every installed file takes longer than compiling those that are imported.
	$(INSTALL) ".[dev]" --no-compile
	@# The tests read its chat templates, and never import it.
	$(BIN)/python -m pip install --quiet --no-deps $(TRL)
	@touch $@ $(VENV)/.base
