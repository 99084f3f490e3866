PYTHON ?= python3
BIN := .venv/bin

# Compiling only what is imported, once, is a minute quicker than having pip compile everything.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: checks pytest docs lint types test test-hosts test-lowest demo bundles format

test: .venv/installed
	$(MAKE) -j 2 checks pytest

# At a low priority, the checks use the time in which tests wait for their subprocesses.
checks: .venv/installed
	nice -n 10 $(MAKE) -j 1 lint docs types

pytest: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types: .venv/installed
	$(BIN)/mypy

# The tests, with each dependency at the lowest release that pyproject.toml allows.
# KEEP names a package to take from constraints.txt instead, as in `make test-lowest KEEP=torch`.
KEEP ?= nothing
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '[A-Za-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' | grep -v '^$(KEEP)==' > .venv-lowest/pins.txt
	-grep '^$(KEEP)==' constraints.txt >> .venv-lowest/pins.txt
	.venv-lowest/bin/pip install -q --no-compile -c .venv-lowest/pins.txt -e '.[dev]'
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -W ignore::DeprecationWarning

docs: .venv/installed
	$(BIN)/mkdocs build --strict

demo: .venv/installed
	$(BIN)/medisent demo -o demo --overwrite

# Rewrites bundles/*/configs and docs/reference/settings.md from configs/ and the settings' definitions.
bundles: .venv/installed
	$(BIN)/python -m medisent.bundle.render
	$(BIN)/python docs/make_settings.py

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@

# MONAI Label's and MONAI Deploy's own classes, in an environment that lies over .venv.
test-hosts: .venv-hosts/installed
	LD_LIBRARY_PATH=$$(echo .venv-hosts/lib/*/site-packages/nvidia/cuda_runtime/lib) \
		.venv-hosts/bin/python -m pytest -q tests/hosts

.venv-hosts/installed: .venv/installed tests/hosts/requirements.txt
	$(PYTHON) -m venv --clear .venv-hosts
	.venv-hosts/bin/pip install -q --no-compile --no-deps -r tests/hosts/requirements.txt
	echo $(CURDIR)/.venv/lib/*/site-packages > $$(echo .venv-hosts/lib/*/site-packages)/project.pth
	touch $@
