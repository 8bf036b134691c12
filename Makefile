# `make run` and `make test` do all the set-up. See docs/testing.md for the rest.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# In CI nothing may be left out. Elsewhere, a machine does what it can and says what it did not.
PYTEST := $(BIN)/python -m pytest $(if $(CI),--no-skips)
OPTIONAL := $(if $(CI),,-)
SOFTROCE := $(BIN)/python -m rdma_transport.softroce
VERBS_SUITE := $(BIN)/python -m pytest -m verbs --no-skips -p no:cacheprovider
AS_ON_A_REAL_CARD := $(BIN)/python tests/verbs/as_on_a_real_card.py

BUILD_PACKAGES := build-essential python3-dev python3-venv libibverbs-dev ibverbs-providers libfabric-dev
QEMU := qemu-system-$(if $(filter aarch64,$(shell uname -m)),arm,x86)
TEST_PACKAGES := $(QEMU) busybox-static ccache zstd git iproute2 libfabric-dev ibverbs-utils perftest python3-pyverbs
LAUNCHER_PACKAGES := openmpi-bin mpich slurmctld slurmd slurm-client munge

SOURCES := $(shell find csrc src -name '*.[ch]' -o -name '*.pyx' -o -name '*.pxi')
C_FILES := $(shell find csrc src tests benchmarks -name '*.[ch]' -type f -o -name '*.cc')

.PHONY: test-core test-frameworks test-confined
.PHONY: run test test-fast test-host test-verbs test-torch-suite test-tensorflow-verbs
.PHONY: test-torch-2.14 test-torch-verbs
.PHONY: test-ofi test-cuda lint format build tools clean

run: build
	$(BIN)/python -m rdma_transport.bench

# The suites run side by side, longest first. Much of their time is spent waiting.
SUITES := test-verbs test-core test-frameworks test-ofi test-confined test-cuda
test: $(VENV)/frameworks.done test-packages
	$(MAKE) --jobs=3 --keep-going --output-sync=target --assume-old=test-packages $(SUITES)

# Several of them compile the core with the same flags.
test-core test-ofi test-confined: export PATH := /usr/lib/ccache:$(PATH)
test-core test-ofi test-confined: export CCACHE_NOHASHDIR := 1

test-fast: tools
	$(PYTEST) -m "not (verbs or ofi or guest or framework or slow)"

test-host: test-core test-frameworks test-confined

test-core: $(VENV)/frameworks.done test-packages
	$(PYTEST) -m "not (verbs or ofi or framework)"

test-frameworks: $(VENV)/frameworks.done test-packages
	$(PYTEST) -m "framework and not (verbs or ofi)"

test-confined: $(VENV)/frameworks.done test-packages
	$(BIN)/python tests/failure/as_in_a_container.py $(PYTEST) -k shm -m "not (verbs or guest)"
	$(BIN)/python tests/failure/on_one_core.py $(PYTEST) -k shm -m "not (verbs or guest or framework or slow)"

# The second pass leaves out what runs on its own libfabric, and what measures an idle or long run.
# The provider under its wrapper leaks 2 KB for each endpoint in libfabric 1.17.
test-ofi: tools test-packages
	$(PYTEST) -m ofi
	$(BIN)/python tests/ofi/as_on_efa.py $(PYTEST) -m ofi --ignore tests/ofi --ignore tests/bench \
	    --ignore tests/failure/test_footprint.py \
	    -k "not (an_idle_lane_lets_its_thread_sleep or guests_that_come_and_go)"

# On a GPU if there is one, and otherwise on a double of libcuda. See docs/gpu.md.
CUDA_SUITE := $(BIN)/python tests/cuda/run.py -p no:cacheprovider $(if $(CI),--no-skips)
test-cuda: $(VENV)/frameworks.done test-packages
	PYTHONDONTWRITEBYTECODE= $(CUDA_SUITE) tests/cuda -m "not verbs"
	@if $(SOFTROCE) --check; then \
	    set -x; $(SOFTROCE) -- $(CUDA_SUITE) -m verbs tests/cuda/test_gpu_ver*.py; \
	else \
	    echo "LEFT OUT: GPU tensors over verbs, for the reason above."; \
	    test -z "$(CI)"; \
	fi

# PyTorch's own distributed tests, with more ranks than the 2 of `make test`.
WORLD_SIZES ?= 3 4
test-torch-suite: $(VENV)/frameworks.done
	for size in $(WORLD_SIZES); do \
	    TORCH_SUITE_RANKS=$$size $(PYTEST) tests/torch_backend/test_pytorch_suite.py || exit; \
	done

# Installs $(1) into a venv in the target's folder, which takes other packages from the first.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
define second_venv
$(BIN)/python -m venv $(@D)
echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
    > "$$($(@D)/bin/python $(SITE_PACKAGES))/project.pth"
$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(1)
touch $@
endef

TORCH_VENV ?= build/torch-2.14
test-torch-2.14: $(VENV)/frameworks.done $(TORCH_VENV)/torch.done
	$(TORCH_VENV)/bin/python -c 'import torch; assert torch.__version__.startswith("2.14.")'
	$(TORCH_VENV)/bin/python -m pytest --no-skips tests/torch_backend \
	    tests/packaging/test_torch_entry_point.py

$(TORCH_VENV)/torch.done: | $(BIN)/python
	$(call second_venv,'torch==2.14.*')

test-torch-verbs: $(VENV)/frameworks.done test-packages
	@$(BIN)/python -m compileall -q src
	$(SOFTROCE) --guest --avx --memory 3G -- $(BIN)/python tests/torch_backend/ddp_over_verbs.py

# Every verbs test runs as on a real card. These also run as root, with no limit on locked memory.
VERBS_TESTS ?= tests/memory tests/transport tests/publish/test_unstaged.py \
    $(addprefix tests/transfers/test_,scattered.py stats.py withdrawing.py) \
    $(addprefix tests/failure/test_,fork.py frozen_payloads.py) \
    tests/verbs/test_memlock.py tests/verbs/test_verbs_settings.py tests/doctor/test_doctor_verbs.py

# The guest reads bytecode but cannot write it, and compiling there is slow.
test-verbs: tools test-packages
	@$(BIN)/python -m compileall -q src tests
	@PYTHONDONTWRITEBYTECODE= $(PYTEST) -m verbs --collect-only -qq >/dev/null
	@$(BIN)/python tests/transport/verbs_suite.py
	@if $(SOFTROCE) --check; then \
	    set -x; $(SOFTROCE) --timeout 4000 -- \
	        sh -c '$(VERBS_SUITE) $(VERBS_TESTS) && $(AS_ON_A_REAL_CARD) $(VERBS_SUITE)'; \
	else \
	    echo "LEFT OUT: every test of the verbs link. This machine has no RDMA device and" \
	        "cannot boot the soft-RoCE guest, for the reason above."; \
	    test -z "$(CI)"; \
	fi

# The guest is too slow to compile the plug-in, and finds the one that is built here.
test-tensorflow-verbs: $(VENV)/frameworks.done test-packages
	@$(BIN)/python -m compileall -q src
	$(BIN)/python -m rdma_transport.tensorflow
	$(SOFTROCE) --guest --avx --memory 3G --env NO_GCE_CHECK=true -- \
	    $(BIN)/python tests/tensorflow_plugin/over_verbs.py

# These two need micromamba, which gives them each Python and a compiler for glibc 2.28.
WHEEL_PYTHONS ?= 3.11 3.12 3.13 3.14 3.15
.PHONY: wheels test-wheels test-aarch64
wheels:
	$(OPTIONAL)scripts/install-packages libibverbs-dev libfabric-dev
	scripts/wheels build $(WHEEL_PYTHONS)

# Tests what `make wheels` left in dist/, on the oldest Python and the newest.
test-wheels:
	for python in $(sort $(firstword $(WHEEL_PYTHONS)) $(lastword $(WHEEL_PYTHONS))); do \
	    scripts/wheels install $$python && \
	    $(MAKE) --assume-old=tools test-fast VENV=build/wheels/test-$$python || exit; \
	done

# The C tests, cross-compiled. C_EFFORT scales their numbers of seeds. qemu-user drops madvise.
C_EFFORT ?= 0.2
test-aarch64: tools
	$(OPTIONAL)scripts/install-packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	C_TARGET=aarch64 C_EFFORT=$(C_EFFORT) $(BIN)/python -m pytest -m "not (verbs or ofi)" \
	    -k "not ask_for_huge_pages" \
	    tests/protocol tests/payload tests/core tests/fuzz tests/memory/test_regions.py \
	    tests/transport/test_lane_states.py tests/transport/test_transport_interface.py \
	    tests/collectives/test_reduction_kernels.py

PEERS_VENV ?= build/peers
.PHONY: benchmarks
benchmarks: $(VENV)/frameworks.done $(PEERS_VENV)/peers.done test-packages
	$(PEERS_VENV)/bin/python -m benchmarks $(ARGS)

$(PEERS_VENV)/peers.done: requirements-benchmarks.txt | $(VENV)/frameworks.done
	$(call second_venv,--requirement $<)

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest rdma_transport._core rdma_transport._exit_status \
	    rdma_transport.ps._native --ignore-missing-stub
	$(BIN)/python scripts/check_python_layers.py
	$(BIN)/python scripts/check_c_layers.py
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	mkdir -p build/lint && cd build/lint && $(CC) -c -O2 -std=c11 -fopenmp-simd -D_GNU_SOURCE -Wall -Wextra \
	    -Werror -I../../csrc -I../../csrc/include $(abspath $(filter csrc/%.c src/rdma_transport/ps/%.c,$(C_FILES)))

format: tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)

clean:
	rm -rf build dist $(VENV) src/*/*.so src/*/*/*.so src/*.egg-info

# ---- Set-up ----

build: $(VENV)/build.done
tools: build $(VENV)/tools.done

$(BIN)/python:
	$(OPTIONAL)scripts/install-packages $(BUILD_PACKAGES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	    echo "Python 3.11 or later is needed; name one, as in: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/build.done: $(SOURCES) setup.py pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/tools.done: requirements-dev.txt | $(BIN)/python
	$(PIP) --requirement requirements-dev.txt
	touch $@

# torch goes first and alone, so that nothing else can choose a larger build of it.
$(VENV)/frameworks.done: requirements-frameworks.txt | tools
	$(PIP) torch==2.13.0
	$(PIP) --requirement requirements-frameworks.txt
	touch $@

# The launchers bring system services with them, so only CI installs them unasked.
.PHONY: test-packages
test-packages:
	$(OPTIONAL)scripts/install-packages $(TEST_PACKAGES) $(if $(CI),$(LAUNCHER_PACKAGES))
