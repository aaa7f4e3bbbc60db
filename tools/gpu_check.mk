# `make gpu-check`, for a GPU machine with no network: it uses $(PYTHON)'s packages and the nvcc on
# the path. docs/development.md describes the stages.

GPU_PATH := $(CURDIR)/build/gpu/site:$(CURDIR):$(PYTHONPATH)
GPU_PYTHON := PYTHONPATH=$(GPU_PATH) PYTHONUNBUFFERED=1 $(PYTHON)
RESULTS ?= build/gpu
GPU_JOBS ?= 8
GPU_SECONDS ?= 560
# A GPU adds nothing to the two files that are left out.
GPU_PYTEST := $(GPU_PYTHON) -m pytest -n $(GPU_JOBS) --dist worksteal \
              --ignore tests/project/test_build.py --ignore tests/routes/test_traffic.py
GPU_BENCH := $(GPU_PYTHON) -m benchmarks --rounds 5 --jobs $(GPU_JOBS) $(BENCH_ARGS)

# The most informative first.
GPU_STAGES := gpu-build gpu-test-kernels gpu-bench-steps gpu-bench-targets gpu-bench-rows \
              gpu-bench-tiers gpu-test-rest gpu-sanitize gpu-bench-routes gpu-bench-compiled gpu-bench-rest
.PHONY: gpu-check gpu-test gpu-bench gpu-install $(GPU_STAGES) $(GPU_STAGES:%=%-unlimited)

# Better missing from the summary than passed unchecked.
gpu-check: STAGES = $(filter-out $(if $(shell command -v compute-sanitizer),,gpu-sanitize),$(GPU_STAGES))
gpu-test: STAGES := gpu-test-kernels gpu-test-rest
gpu-bench: STAGES := gpu-bench-steps gpu-bench-targets gpu-bench-rows gpu-bench-tiers gpu-bench-routes
$(GPU_STAGES): STAGES = $@
gpu-check gpu-test gpu-bench $(GPU_STAGES):
	@MAKE='$(MAKE)' bash tools/run_stages.sh $(GPU_SECONDS) $(STAGES)

# With no GPU a stage would pass on the CPU.
gpu-install:
	$(PYTHON) -m pip install --no-index --no-build-isolation --no-deps --upgrade \
	    --target build/gpu/site -Cbuild-dir=build/gpu/package .
	$(GPU_PYTHON) -c 'import jax; print(jax.devices("cuda"))'

$(GPU_STAGES:%=%-unlimited): gpu-install

gpu-build-unlimited:
	$(GPU_PYTHON) -m jaxnorm | tee build/gpu/self-check.txt
	@grep -q 'cuda kernels: ok' build/gpu/self-check.txt || \
	    { echo 'The CUDA kernels did not run, or gave wrong results: see above.'; exit 1; }

gpu-test-kernels-unlimited:
	$(GPU_PYTEST) -m cuda $(ARGS)

gpu-test-rest-unlimited:
	$(GPU_PYTEST) -m 'not (cuda or cpu or emulator or slow or large)' $(ARGS)

# Each tool on each tier's kernels, side by side, on the trials that have the most branches.
gpu-sanitize-unlimited:
	for tool in memcheck racecheck synccheck; do printf "$$tool %s\n" block cluster streaming; done \
	    | xargs -n 2 -P 9 sh -c 'PYTHONPATH=$(GPU_PATH) \
	    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool $$0 --error-exitcode 1 \
	    --report-api-errors no --kernel-name kns=jaxnorm $(PYTHON) -m pytest -q -p no:cacheprovider \
	    tests/functions/test_conformance.py -k "cuda-$$1 and (residual or mask or 191 or add)"'

# The README's steps: training, fine-tuning and inference.
gpu-bench-steps-unlimited:
	$(GPU_PYTHON) -m benchmarks.whole_steps --jobs $(GPU_JOBS) \
	    --network ResNet-50 'diffusion blocks' pre-norm $(STEPS_ARGS) \
	    > $(RESULTS)/steps.md; status=$$?; cat $(RESULTS)/steps.md; exit $$status

# Compiling takes most of a benchmark's time, so no stage has more than four JAX contenders.
gpu-bench-targets-unlimited:
	$(GPU_BENCH) --sections train --json $(RESULTS)/targets.json \
	    --contenders jaxnorm default flax torch floor

gpu-bench-rows-unlimited:
	$(GPU_BENCH) --sections rows --json $(RESULTS)/rows.json --contenders jaxnorm flax torch floor

gpu-bench-tiers-unlimited:
	$(GPU_BENCH) --sections train --json $(RESULTS)/tiers.json \
	    --contenders jaxnorm block cluster streaming floor

gpu-bench-routes-unlimited:
	$(GPU_BENCH) --sections train --json $(RESULTS)/routes.json --contenders unfused xla flax

gpu-bench-compiled-unlimited:
	$(GPU_BENCH) --sections train --dtypes bfloat16 --json $(RESULTS)/compiled.json \
	    --contenders jaxnorm default compiled

gpu-bench-rest-unlimited:
	$(GPU_BENCH) --sections blocks bare forward --dtypes bfloat16 --json $(RESULTS)/rest.json \
	    --contenders jaxnorm default flax torch floor
