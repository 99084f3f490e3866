PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo bundles format

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

demo: .venv/installed
	$(BIN)/medisent demo -o demo --overwrite

# Rewrites bundles/*/configs and docs/settings.md from configs/ and the settings' definitions.
bundles: .venv/installed
	$(BIN)/python -m medisent.bundle.render
	$(BIN)/python docs/make_settings.py

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
