PYTHON ?= python3
VENV := .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
INSTALL := $(VENV)/bin/pip install --quiet torch==2.13.0 --editable

.PHONY: demo test lint bench

demo: $(VENV)/.demo
	examples/demo.sh $(if $(TEXT),--text "$(TEXT)") $(ARGS)

test: lint
	$(VENV)/bin/pytest $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/bin/pip
	$(INSTALL) '.[dev,cu13]'
	touch $@ $(VENV)/.demo
