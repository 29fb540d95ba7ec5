# Every target sets up what it needs in .venv/ and .stacks/.
# To use an environment that has torch already, such as a container's: make bench PY=python3
PY ?= .venv/bin/python
TORCH ?= torch==2.13.0
ARGS ?=

ifeq ($(PY),.venv/bin/python)
BASE := .venv/.base
TOOLS := .venv/.tools
endif
STACKS = $(PY) tests/stacks.py
# The one release that has both its own forking writer and Megatron-LM's training code.
DEMO_STACK = 0.19
SOAK_STACK ?= 0.16
PROGRAMS ?= 100

.PHONY: demo test unit explore differential lint soak restarts bench upstream matrix nemo frameworks platforms gluster newest

demo: $(BASE)
	@path=$$($(STACKS) $(DEMO_STACK) --install-only) && PYTHONPATH="$$path" $(PY) -m nemo_ckpt_fix demo $(ARGS)

test: $(TOOLS)
	$(STACKS) ci -- $(ARGS)

unit: $(TOOLS)
	$(PY) -m pytest -q tests/with_torch/modules --ignore tests/with_torch/modules/test_interleavings.py $(ARGS)

explore: $(TOOLS)
	EXPLORE_ALL=1 $(PY) -m pytest -q -s tests/with_torch/modules/test_interleavings.py $(ARGS)

differential: $(TOOLS)
	DIFFERENTIAL_PROGRAMS=$(PROGRAMS) $(STACKS) 0.11 0.21 -- tests/with_megatron/each_release/test_differential.py tests/with_torch/dcp/test_differential.py -s $(ARGS)

lint: $(TOOLS)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

soak: $(TOOLS)
	@path=$$($(STACKS) $(SOAK_STACK) --install-only) && PYTHONPATH="$$path:tests" OMP_NUM_THREADS=1 $(PY) -W ignore -m rig.soak $(ARGS)

restarts: $(TOOLS)
	@path=$$($(STACKS) 0.21 --install-only) && PYTHONPATH="$$path:tests" OMP_NUM_THREADS=1 $(PY) -W ignore -m rig.restarts $(ARGS)

upstream: $(TOOLS)
	@for side in stock patched; do PYTHONPATH="$$PWD:$$PWD/tests:$$PYTHONPATH" OMP_NUM_THREADS=1 PYTORCH_NVML_BASED_CUDA_CHECK=1 \
	$(PY) -W ignore -m rig.upstream $$side "$${MEGATRON_LM:?name a checkout of Megatron-LM}" upstream-results.jsonl $(ARGS) || exit; done

bench: $(TOOLS)
	$(PY) benchmarks/run.py $(ARGS)

platforms: gluster

# The tests on a network file system skip without it.
gluster:
	@dpkg -s glusterfs-client libfaketime >/dev/null 2>&1 || [ "$$(id -u)" != 0 ] || { apt-get update -qq && \
	DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends glusterfs-client libfaketime; }

matrix nemo frameworks platforms: $(TOOLS)
	$(STACKS) $@ -- $(ARGS)

newest:
	python3 tests/stacks.py newest -- $(ARGS)

.venv/.base:
	python3 -m venv .venv
	$(PY) -m pip install --quiet --no-compile $(TORCH) wrapt numpy psutil einops packaging
	touch $@

.venv/.tools: .venv/.base tests/requirements.txt
	$(PY) -m pip install --quiet --no-compile -r tests/requirements.txt
	touch $@
