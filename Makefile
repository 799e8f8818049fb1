PYTHON ?= python3
GPU_WHEELS ?= wheelhouse/gpu
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.h)
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt $(PIP_FLAGS)

.PHONY: install demo test test-slow test-gpu gpu-wheels lint bench

install: .venv/installed

demo: install
	$(BIN)/python examples/demo.py

# By file, since a file's tests share their models and servers. tests/conftest.py orders the files.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: .venv/clients-installed
	$(BIN)/pytest -m slow

# It runs from the checkout, in the Python that has PyTorch for CUDA, and adds its few other needs under build/.
test-gpu: $(GPU_WHEELS)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/gpu-site $(GPU_WHEELS)/*.whl
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/gpu-site $(PYTHON) tests/gpu_report.py $(BENCHMARK_FLAGS)

gpu-wheels: $(GPU_WHEELS)

$(GPU_WHEELS):
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: $(PIP_FLAGS) --requirement tests/gpu-wheels.txt --dest $@.part
	mv $@.part $@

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
	$(INSTALL) --no-deps guidance==0.3.1
	touch $@
