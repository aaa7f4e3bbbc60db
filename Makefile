# Every target sets up what it needs. docs/development.md describes them.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/package
CUDA12 ?= build/cuda12-toolkit
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The checkout must not hide the installed package, which holds the compiled modules.
export PYTHONSAFEPATH := 1
# Test processes share one GPU.
export XLA_PYTHON_CLIENT_PREALLOCATE := false

MACHINE := JAXNORM_CUDA_VERSION=$(JAXNORM_CUDA_VERSION) $(PYTHON) cmake/machine.py
GPU_ARCHS := $(shell $(MACHINE) archs)
# The major version of JAX's CUDA plugin; empty where none fits.
PLUGIN := $(shell $(MACHINE) plugin)
# Only this machine's GPUs, and the architecture whose machine code the tests read.
JAXNORM_CUDA_ARCHS ?= $(sort 90 $(GPU_ARCHS))
export JAXNORM_CUDA_ARCHS

# Packages that only the build sees. With the oldest jaxlib's headers, the kernels outlast any change
# of JAX in the environment, as when a GPU plugin holds it to an earlier version.
BUILD_ONLY := --upgrade --target $(VENV)/build-only
BUILDING := PYTHONPATH=$(abspath $(VENV))/build-only

# JAX prefers any part of CUDA 13 that it can import, so beside its CUDA 12 plugin there is none.
ifeq ($(PLUGIN),12)
NVCC_TARGET := $(BUILD_ONLY)
DEV_GROUP := tools
else
DEV_GROUP := dev
endif

NATIVE := CMakeLists.txt $(shell find cmake xla_ffi -type f)
CXX_FILES := $(shell find xla_ffi tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
CMAKE := $(BUILDING) $(BIN)/cmake -G Ninja -DCMAKE_BUILD_TYPE=Release \
         -DPython_EXECUTABLE=$(BIN)/python
CPU_MODULE = $(CMAKE) -S . -DJAXNORM_CUDA=0 -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
# Optimizing XLA's machine code would take half of a test's time, and the kernels are not XLA's.
# XLA aborts on a flag that it does not know, so this one must exist in every supported JAX.
TEST_XLA_FLAGS ?= --xla_backend_optimization_level=0
PYTEST := XLA_FLAGS='$(TEST_XLA_FLAGS)' $(BIN)/python -m pytest -n auto --dist worksteal
KERNEL_TESTS := tests/functions/test_conformance.py tests/cpu/test_handlers.py
# Without these, page faults on fresh results swamp every contender's time.
STEADY_MALLOC := MALLOC_MMAP_MAX_=0 MALLOC_ARENA_MAX=1 MALLOC_TRIM_THRESHOLD_=100000000000
ONLY_AVX2 := JAXNORM_CPU_ISA=avx2 XLA_FLAGS=--xla_cpu_max_isa=AVX2 ATEN_CPU_CAPABILITY=avx2 \
             ONEDNN_MAX_CPU_ISA=AVX2

.PHONY: demo test test-large test-slow lint bench traffic traffic-oldest traffic-newest count steps published survey notebooks soak sanitize \
        portability arm wheel install-check build emulator cuda12-check

demo: build $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

# Much of the suite demands kernels. A GPU that cannot run them gets only the "xla" path's trials.
test: build emulator $(VENV)/.has-dev
ifeq ($(PLUGIN),)
	$(PYTEST) $(ARGS)
else
	if $(BIN)/python -c 'from jaxnorm._kernels import loader; loader.load("cuda")'; \
	then $(PYTEST) $(ARGS); \
	else $(PYTEST) tests/functions/test_conformance.py -m xla && JAX_PLATFORMS=cpu $(PYTEST) $(ARGS); fi
endif

test-large: build $(VENV)/.has-dev
	$(PYTEST) -m large $(ARGS)

test-slow: build $(VENV)/.has-dev
	$(BIN)/python -m pytest -m slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

bench: build $(VENV)/.has-dev
	PYTHONPATH=. $(STEADY_MALLOC) $(if $(AVX2),$(ONLY_AVX2)) $(BIN)/python -m benchmarks $(ARGS)

# On the oldest and the newest GPU plugin, side by side.
traffic:
	$(MAKE) -j 2 --output-sync traffic-oldest traffic-newest

traffic-oldest: PYTHON = python3.11
traffic-newest: PYTHON = python3.13
traffic-oldest traffic-newest:
	JAXNORM_CUDA_ARCHS=90 $(MAKE) count PYTHON=$(PYTHON) VENV=build/$@ BUILD=build/$@/package \
	    DEV_GROUP='demo --group gpu-compiler'

count: build $(VENV)/.has-dev
	JAX_PLATFORMS=cpu PYTHONPATH=. $(BIN)/python -m benchmarks.traffic $(ARGS)

steps: build $(VENV)/.has-dev
	$(STEADY_MALLOC) PYTHONPATH=. $(BIN)/python -m benchmarks.whole_steps $(ARGS)

published: build $(VENV)/.has-dev
	$(STEADY_MALLOC) JAX_PLATFORMS=cpu PYTHONPATH=. $(BIN)/python -m benchmarks.published $(ARGS)

survey: build $(VENV)/.has-dev
	JAX_PLATFORMS=cpu PYTHONPATH=. $(BIN)/python -m benchmarks.survey

notebooks: build $(VENV)/.has-dev
	$(BIN)/python notebooks/run.py $(ARGS)

soak: build emulator $(VENV)/.has-dev
	JAXNORM_TRIALS=$${JAXNORM_TRIALS:-10000} $(PYTEST) tests/functions/test_properties.py \
		tests/transforms/test_transform_stacks.py tests/fuse/test_*_programs.py $(ARGS)

sanitize: $(VENV)/.has-build
	$(CMAKE) -S tests/emulator -B build/sanitized -DJAXNORM_SANITIZE=ON
	$(BIN)/cmake --build build/sanitized
	printf '%s\n' 0 1000000 | xargs -n 1 -P 2 build/sanitized/random_calls $${JAXNORM_TRIALS:-250}

# Needs Debian's clang.
portability: build $(VENV)/.has-dev
	$(CPU_MODULE) -B build/clang -DCMAKE_CXX_COMPILER=clang++
	$(BIN)/cmake --build build/clang
	JAXNORM_TEST_CPU=build/clang $(PYTEST) $(KERNEL_TESTS) -m cpu

# Needs Debian's qemu-user and g++-aarch64-linux-gnu, and a PYTHON of Debian's version.
arm: build/arm/python $(VENV)/.has-dev
	$(CPU_MODULE) -B build/arm/module -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	    -DCMAKE_CXX_FLAGS='-idirafter $(abspath build/arm/root/usr/include)' \
	    -DPython_INCLUDE_DIR=$$(echo $(abspath build/arm/root/usr/include)/python3*)
	$(BIN)/cmake --build build/arm/module
	rm -rf build/arm/site/jaxnorm && cp -r jaxnorm build/arm/site
	cp build/arm/module/_cpu*.so build/arm/site/jaxnorm/_cpu.so
	XLA_FLAGS='$(TEST_XLA_FLAGS)' JAXNORM_TEST_DEVICES=1 build/arm/python -m pytest \
	    tests/functions/test_conformance.py -m cpu $(ARGS)

build/arm/python: tools/arm.sh | $(VENV)/.has-build
	bash tools/arm.sh build/arm

wheel: $(VENV)/.has-build
	bash tools/wheels.sh

# The oldest compiler, on the architectures with and without clusters and asynchronous copies.
cuda12-check: $(VENV)/.has-build $(CUDA12)/bin/nvcc
	PATH=$(abspath $(CUDA12))/bin:$$PATH JAXNORM_CUDA_VERSION=12 $(CMAKE) -S . -B build/cuda12 \
	    -DJAXNORM_CUDA_ARCHS=75,90 -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	$(BIN)/cmake --build build/cuda12 --target _cuda
	PYTHONPATH=build/cuda12 $(BIN)/python -c 'import _cuda; assert _cuda.handlers()'

$(CUDA12)/bin/nvcc:
	micromamba create --yes --quiet --prefix $(abspath $(CUDA12)) --channel conda-forge cuda-nvcc=12.0

install-check: $(VENV)/.has-dev
	bash tools/install_check.sh

build: $(VENV)/.built

emulator: $(VENV)/.has-build
	$(CMAKE) -S tests/emulator -B build/emulator
	$(BIN)/cmake --build build/emulator

$(VENV)/.has-build: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group nvcc $(NVCC_TARGET)
	$(BIN)/python -m pip install --quiet --no-deps --group headers $(BUILD_ONLY)
	$(BIN)/python -m pip install --quiet --group build $(PLUGIN:%='jax[cuda%]')
	touch $@

$(VENV)/.has-demo: $(VENV)/.has-build
	$(BIN)/python -m pip install --quiet --group demo
	touch $@

# With no GPU to serve, the plugin is only a compiler. Unless JAX is kept to the CPU, it would
# greet every program in this environment with a traceback for want of NVIDIA's libraries.
$(VENV)/.has-dev: $(VENV)/.has-build
	$(BIN)/python -m pip install --quiet --group $(DEV_GROUP)
ifeq ($(PLUGIN),)
	echo 'import os; os.environ.setdefault("JAX_PLATFORMS", "cpu")' \
	    > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/jax_on_cpu.pth"
endif
	touch $@

$(VENV)/.built: $(VENV)/.has-build $(NATIVE)
	$(BUILDING) $(BIN)/python -m pip install --no-build-isolation --no-deps \
	    -Cbuild-dir=$(BUILD) --editable .
	touch $@

include tools/gpu_check.mk
