# Every target sets up what it needs in .venv and build/. See docs/install.md.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
LATENTIA_CUDA ?= AUTO
LATENTIA_WERROR ?= OFF
JOBS ?= $(shell nproc)

export PATH := $(abspath $(VENV))/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export PIP_DISABLE_PIP_VERSION_CHECK := 1

PIP_INSTALL := $(VENV)/bin/python -m pip install --quiet --no-warn-conflicts
HAS_GPU := $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo yes)
CTEST := ctest --parallel $(JOBS) --output-on-failure --no-tests=error --test-dir
# Workers share the cores and any GPU, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile
SANITIZED := $(BUILD)/sanitize
SANITIZED_TESTS := $(wildcard $(addprefix tests/python/test_,*sanitizer.py *bad_values.py limits.py random_calls.py))
PREFIX_FOR_EXAMPLE := $(abspath $(BUILD))/prefix

LIST_SOURCES := find include src tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu'

# $(call install,extras,build folder,pip options): an editable install that keeps its build folder.
install = $(PIP_INSTALL) --no-build-isolation --editable '.$(1)' --config-settings=build-dir=$(BUILD)/$(2) $(3)
define_cmake = --config-settings=cmake.define.$(1)

.PHONY: demo install build test sanitize lint format wheel clean
.NOTPARALLEL:

demo: install
	$(if $(HAS_GPU),$(PIP_INSTALL) 'torch>=2.10')
	$(VENV)/bin/python examples/decode.py

# Only what this machine can run: the GPU kernels need a GPU as well as nvcc.
install: $(VENV)/.build-tools
	@echo "Building Latentia$(if $(HAS_GPU),; the GPU kernels need nvcc and take a few minutes, for the CPU)"
	@$(call install,,install,$(call define_cmake,LATENTIA_CUDA=$(if $(HAS_GPU),$(LATENTIA_CUDA),OFF)))

# Everything, compiled once: the Python package, the C++ library and its tests.
build: $(VENV)/.build-tools
	@echo "Building Latentia and its tests"
	@$(call install,[test],all,$(foreach setting,\
	  LATENTIA_CUDA=$(LATENTIA_CUDA) LATENTIA_WERROR=$(LATENTIA_WERROR) LATENTIA_TESTS=ON,$(call define_cmake,$(setting))))
	cmake --build $(BUILD)/all

test: build
	$(CTEST) $(BUILD)/all
	cmake --install $(BUILD)/all --prefix $(PREFIX_FOR_EXAMPLE)
	cmake -S examples/cpp -B $(BUILD)/example -G Ninja -DCMAKE_PREFIX_PATH=$(PREFIX_FOR_EXAMPLE)
	cmake --build $(BUILD)/example
	$(BUILD)/example/decode
	$(PYTEST)

# The CPU's code under AddressSanitizer and UndefinedBehaviorSanitizer. Without its site hooks (-S), Python imports
# this copy of the package instead of the editable one. It frees little at exit, so only the C++ tests look for leaks.
sanitize: build
	cmake -S . -B $(SANITIZED) -G Ninja -DLATENTIA_SANITIZE=ON -DLATENTIA_CUDA=OFF -DLATENTIA_PYTHON=ON -DLATENTIA_TESTS=ON
	cmake --build $(SANITIZED)
	$(CTEST) $(SANITIZED)
	cmake -E copy_directory python $(SANITIZED)/site
	cmake --install $(SANITIZED) --component python --prefix $(SANITIZED)/site
	export PYTHONPATH=$(abspath $(SANITIZED))/site:$$(python -c 'import site; print(*site.getsitepackages(), sep=":")'); \
	  export LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0; \
	  python -S -m pytest --capture=sys -m 'not (gpu or gigabytes)' -k 'not torch' $(SANITIZED_TESTS)

lint: $(VENV)/.lint-tools
	$(LIST_SOURCES) | xargs clang-format --dry-run --Werror
	ruff format --check
	ruff check
	mypy
	cmake -S . -B $(BUILD)/lint -G Ninja -DLATENTIA_CUDA=$(LATENTIA_CUDA) -DLATENTIA_PYTHON=ON -DLATENTIA_TESTS=ON
	grep -o '"file": ".*\.cpp"' $(BUILD)/lint/compile_commands.json | cut -d '"' -f 4 | sort -u \
	  | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p $(BUILD)/lint
	clang-tidy --quiet examples/cpp/*.cpp -- -std=c++20 -Iinclude -isystem "$$(tvm-ffi-config --dlpack-includedir)"

format: $(VENV)/.lint-tools
	$(LIST_SOURCES) | xargs clang-format -i
	ruff format

wheel: $(VENV)/.build-tools
	LATENTIA_CUDA=$(LATENTIA_CUDA) $(VENV)/bin/python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist .

clean:
	rm -rf $(BUILD) dist

# $(call listed,key): a list of requirements from pyproject.toml, one a line.
listed = $(VENV)/bin/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# The build only reads CUTLASS's headers, so the requirements of its Python package are left out.
$(VENV)/.build-tools: pyproject.toml | $(VENV)/bin/python
	$(PIP_INSTALL) cmake ninja scikit-build-core
	@$(call listed,["build-system"]["requires"]) | $(PIP_INSTALL) --no-deps --requirement /dev/stdin
	@touch $@

$(VENV)/.lint-tools: $(VENV)/.build-tools
	@{ $(call listed,["project"]["dependencies"]); $(call listed,["project"]["optional-dependencies"]["lint"]); } \
	  | $(PIP_INSTALL) --requirement /dev/stdin
	@touch $@
