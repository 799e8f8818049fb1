PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.h)
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt $(PIP_FLAGS)

.PHONY: install demo test test-slow test-gpu lint bench

install: .venv/installed

demo: install
	$(BIN)/python examples/demo.py

# By file, since a file's tests share their models and servers. tests/conftest.py orders the files.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: .venv/clients-installed
	$(BIN)/pytest -m slow

test-gpu: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/spanwise bench HuggingFaceTB/SmolLM2-135M-Instruct

# An editable install: Python edits apply at once, and a change under csrc/ rebuilds the kernels.
.venv/installed: pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev,cuda,geo,ray]'
	$(BIN)/python -m compileall -q src
	touch $@

.venv/clients-installed: tests/clients.txt .venv/installed
	$(INSTALL) --requirement $<
	touch $@
