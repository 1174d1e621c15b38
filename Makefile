PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps

.PHONY: install run test test-runtime test-service lint lock

install: $(INSTALLED)

$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 15) else "Kernova needs Python 3.15 or newer. Try: make PYTHON=python3.15")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --requirement requirements.lock
	$(PIP) --editable .
	touch $@

run: install
	$(BIN)/kernova serve --demo $(ARGS)

test: test-runtime test-service

test-runtime: install
	$(BIN)/pytest -p no:django --ignore tests/service $(ARGS)

test-service: install
	$(BIN)/pytest tests/service $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python manage.py makemigrations --check --dry-run --settings tests.settings

# Keeps the pinned versions. ARGS=--upgrade moves them all.
lock: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --quiet --extra dev --universal --python-version 3.15 \
		--no-header --no-annotate --output-file requirements.lock $(ARGS)

$(BIN)/uv:
	$(MAKE) install
