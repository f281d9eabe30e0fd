PYTHON ?= python3
BIN := .venv/bin

# Packages are installed without bytecode, since most of their modules are never imported. The others have
# to be cached as they are. Outside make, this variable would forbid that, so `make demo` then compiles all.
BYTECODE := $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
unexport PYTHONDONTWRITEBYTECODE

# uv is several times as fast as pip, but does not read pip's settings. So pip installs PyTorch, whose build
# those may choose, and also the rest if uv cannot.
install = $(BIN)/uv pip install --quiet --python .venv --excludes constraints.txt $(2) --editable $(1) \
	|| $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable $(1)

.PHONY: demo test test-full test-hub lint docs wheel check-wheel bench soak gpu-check

demo: .venv/installed
	$(BIN)/etude train gpt

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not hub"

test-full: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not hub"

test-hub: .venv/installed-dev
	$(BIN)/pytest -m hub

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python -m tools.generate

wheel: .venv/installed-torch
	rm -f dist/etude-*.whl dist/etude-*.tar.gz
	$(BIN)/uv build --quiet --python .venv

check-wheel: wheel
	$(BIN)/python -m tools.check_wheel

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python tests/soak.py $(ARGS)

# It installs nothing, since a GPU machine may have no network. Without a .venv it takes $(PYTHON) as it is.
gpu-check:
	$(if $(wildcard .venv/installed-dev),$(BIN)/python,$(PYTHON)) -m tools.gpu_check $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Etude needs Python 3.11 or later: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed-torch: constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --requirement constraints.txt 'uv>=0.10'
	@touch $@

.venv/installed: pyproject.toml .venv/installed-torch
	$(call install,.,$(BYTECODE))
	@touch $@

.venv/installed-dev: pyproject.toml .venv/installed-torch
	$(call install,'.[dev]')
	@touch .venv/installed $@
