# Every target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
# A GPU machine may have no network, so its targets use $(PYTHON) itself if that has torch.
HAS_TORCH := $(shell $(PYTHON) -c "import importlib.util as util; print(util.find_spec('torch') is not None)")
ifeq ($(HAS_TORCH),True)
GPU_PYTHON := $(PYTHON)
else
GPU_PYTHON := $(BIN)/python
GPU_ENVIRONMENT := .venv/.dev
endif
# The other tests have targets of their own.
USUAL := not gpu and not mounts and not slurm and not frameworks

.PHONY: minio simulator oldest-environment demo test test-all test-slow test-gpu test-mounts test-slurm test-frameworks
.PHONY: test-matrix test-package test-recipes coverage lint bench bench-gpu

demo: .venv/.base
	$(BIN)/fsdp2-ext demo

# Every feature once. The other cases of each test, and the slow tests, are in test-all.
test: .venv/.dev
	TEST_KILL_STRIDE=6 $(BIN)/python -m pytest -m "not slow and $(USUAL)" --sample-cases

test-all: .venv/.dev
	$(BIN)/python -m pytest -m "$(USUAL)"

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m "slow and $(USUAL)"

# Ordinary jobs against stock, on the simulated accelerator.
test-recipes: .venv/.dev
	$(BIN)/python -m pytest tests/recipes

test-gpu: $(GPU_ENVIRONMENT)
	TEST_DEVICE=cuda $(GPU_PYTHON) -u -m pytest --verbose --tb=short

# examples/requeue.sbatch on real Slurm. It takes root, and Debian's slurm-wlm, munge and iproute2.
test-slurm: .venv/.dev
	TEST_SLURM=1 $(BIN)/python -m pytest -m slurm tests/slurm

# Two nodes on real FUSE mounts. It needs root, and makes a mount and a network namespace for each test.
test-mounts: .venv/.dev .venv/mounts/bin/passthrough_ll
	TEST_MOUNTS="$(CURDIR)/.venv/mounts/bin" $(BIN)/python -m pytest -m mounts tests/mounts

# LLaMA-Factory and axolotl, which the tests install into .environments.
test-frameworks: .venv/.dev
	$(BIN)/python -m pytest tests/frameworks

test-matrix: .venv/.dev
	$(BIN)/python -m tests.matrix $(ROWS)

# The demo from a built wheel and from a git URL, each in a fresh environment outside the checkout.
test-package: .venv/.base
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$scratch" .; cd "$$scratch"; \
	for source in "$$scratch"/*.whl "git+file://$(CURDIR)"; do \
		$(PYTHON) -m venv --clear env; env/bin/pip install --quiet "$$source"; env/bin/fsdp2-ext demo; \
	done

# Branch coverage over the test process and all the ranks that it forks. TESTS narrows it.
coverage: .venv/.dev
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -m "$(USUAL)" $(TESTS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.seams

bench: .venv/.bench minio
	$(BIN)/python -m benchmarks $(SECTIONS)

# What checkpoints cost a Trainer on one GPU. It needs none of the other benchmarks' peers.
bench-gpu: $(GPU_ENVIRONMENT)
	$(GPU_PYTHON) -m benchmarks gpu

# The tests compile the simulated accelerator when they first need it. This can do so while the earlier ones run.
simulator: .venv/.dev
	nice $(BIN)/python -c "from tests.simulated.accelerator import library; library()"

# Likewise, the tests create the environment of the row `oldest` when they first need it.
oldest-environment: .venv/.dev
	nice $(BIN)/python -c "from tests.matrix import get_interpreter; get_interpreter('oldest')"

# The server that the tests and benchmarks of object storage start. Without it, those tests are skipped.
minio: .venv/minio/bin/minio

.venv/minio/bin/minio: | .venv/.base
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/minio" --channel conda-forge minio-server

.venv/mounts/bin/gcsfuse: | .venv/.base
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/mounts" --channel conda-forge gcsfuse

.venv/mounts/bin/passthrough_ll: | .venv/mounts/bin/gcsfuse
	apt-get update --quiet
	apt-get install --quiet --yes fuse3 gcc iproute2 libfuse3-dev pkg-config
	cc -O1 -o $@ /usr/share/doc/libfuse3-dev/examples/passthrough_ll.c $$(pkg-config --cflags --libs fuse3)

.venv/.base: setup.py
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[test,lint]"
	touch $@

# OLMo-core caps huggingface_hub below what transformers needs, and rich below what import-linter needs. Its
# checkpointer works all the same.
.venv/.bench: .venv/.base
	$(INSTALL) ai2-olmo-core
	$(INSTALL) --editable ".[bench]" "rich>=14.2"
	touch $@
