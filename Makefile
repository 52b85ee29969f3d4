PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: quickstart test lint format benchmark

# Overrides go in ARGS: make quickstart ARGS="train.seed=1 train.output_dir=runs/seed1"
quickstart: .venv/.base
	$(BIN)/thinkrl train --config configs/algos/grpo.yaml $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --cov $(ARGS)
	$(if $(ARGS),,$(BIN)/coverage report --include "thinkrl/algorithms/*" --fail-under 98)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/bandit --quiet --recursive thinkrl
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

benchmark: .venv/.base
	$(BIN)/python benchmarks/compare.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"ThinkRL needs Python 3.11 or newer. Name one: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing ThinkRL into .venv; the first time takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing ThinkRL and its development tools into .venv."
	$(INSTALL) ".[dev]"
	@touch $@ .venv/.base
