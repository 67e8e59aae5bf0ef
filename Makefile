# Each target sets up what it needs under .venvs/. docs/development.md describes them.

NEWEST_VLLM := 0.36.0
OLDEST_VLLM := 0.27.1
OLDEST_TRITON := 3.6.0
NEWEST_TRITON := 3.9.0
# As in vLLM's newest ROCm images.
NEWEST_PYTHON := 3.14

VLLM ?= $(NEWEST_VLLM)
PYTHON ?= python3
SCHEME ?= int4
UV := $(or $(shell command -v uv),.venvs/uv/bin/uv)
export UV
# Without cached bytecode, each process that imports vLLM spends half a minute compiling it.
unexport PYTHONDONTWRITEBYTECODE

ENV := .venvs/vllm-$(VLLM)
OLDEST_ENV := .venvs/vllm-$(OLDEST_VLLM)
LLM_COMPRESSOR_ENV := .venvs/llm-compressor

# One thread in each of two workers.
PYTEST_IN = OMP_NUM_THREADS=1 $(1)/bin/pytest --numprocesses 2 --dist worksteal
PYTEST := $(call PYTEST_IN,$(ENV))
OLDEST_PYTEST := $(call PYTEST_IN,$(OLDEST_ENV))
# Triton reads this on import, so the interpreter's tests are a run of their own.
INTERPRET := TRITON_INTERPRET=1

VLLM_TESTS := tests/plugin tests/registry tests/checkpoint/test_export_in_vllm.py \
	tests/checkpoint/test_kv_cache.py tests/tools/test_other_formats.py
TWO_ENGINES := $(addprefix tests/engine/test_engines.py::, \
	test_reloaded_llm_compressor_checkpoint_through_the_triton_kernels \
	test_tensor_parallel_with_a_split_group_a_shared_expert_and_int8_dense_layers)
TRITON_TESTS := tests/machine_code tests/kernels tests/emulator
# One architecture, and the tests that depend on how Triton specializes and caches a kernel.
SOME_TRITON_TESTS := $(TRITON_TESTS) -k "gfx1201 or self_check or jit_hook"

# Pinned where vLLM and llm-compressor leave a range, so that a new release cannot turn CI red.
TORCH := torch==2.14.0
TRANSFORMERS := transformers==5.27.1
LLM_COMPRESSOR := llmcompressor==0.15.0
GPTQ_WRITERS := gptqmodel==7.7.0 auto-round==0.16.1 $(TRANSFORMERS) compressed-tensors==0.21.0
AWQ_WRITER := autoawq==0.2.9 transformers==4.51.3 compressed-tensors==0.10.2
QUARK_WRITER := amd-quark==0.13 accelerate==1.16.0 datasets==5.2.0 $(TRANSFORMERS) compressed-tensors==0.21.0
MODELOPT_WRITER := 'nvidia-modelopt[hf]==0.49.0' transformers==5.23.0 compressed-tensors==0.21.0
WRITE_WITH = OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(UV) run --no-project --python 3.11 --with torch==2.14.1

.PHONY: demo demo-installed demo-cpu demo-machine-code demo-awq test test-oldest-vllm release-check \
	test-marked-release test-all-on-oldest-vllm test-oldest-triton test-newest-triton \
	test-llm-compressor granite fixture other-fixtures lint format env oldest-env
.PRECIOUS: .venvs/vllm-%/.ready .venvs/triton-%/.ready

demo:
	@if $(PYTHON) -c 'import torch, vllm; exit(not torch.cuda.is_available())' 2>/dev/null; \
	then $(MAKE) --no-print-directory demo-installed; \
	else $(MAKE) --no-print-directory demo-cpu; fi

# The plugin goes into a folder of its own, so the installed vLLM stays as it is.
demo-installed: | $(UV)
	@echo "==> Using the vLLM that $(PYTHON) has"
	@$(UV) pip install --quiet --python $(PYTHON) --target .demo/site --no-deps --reinstall .
	@PYTHONPATH="$(CURDIR)/.demo/site$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONDONTWRITEBYTECODE=1 \
		$(PYTHON) -m examples.demo

demo-cpu: $(ENV)/.ready
	@echo "==> No GPU build of vLLM found: using vLLM $(VLLM) on the CPU host"
	@$(ENV)/bin/python -m examples.demo --cpu-host

granite: $(ENV)/.ready
	@$(ENV)/bin/python -c 'import examples.demo; examples.demo.granite_checkpoint()'

demo-machine-code: granite
	$(ENV)/bin/pytest --quiet --capture=no tests/granite/test_machine_code.py -k $(SCHEME)

demo-awq: granite
	$(ENV)/bin/pytest --quiet --capture=no tests/granite/test_awq.py

test: $(ENV)/.ready
	$(PYTEST) -m "not release and not interpreter"
	$(INTERPRET) $(PYTEST) -m "not release and interpreter"

test-oldest-vllm: $(OLDEST_ENV)/.ready
	$(OLDEST_PYTEST) -m "not release and not interpreter" $(VLLM_TESTS) $(TWO_ENGINES)
	$(INTERPRET) $(OLDEST_PYTEST) -m "not release and interpreter" $(VLLM_TESTS)
	$(OLDEST_PYTEST) -m "not release" $(SOME_TRITON_TESTS)

release-check:
	$(MAKE) --keep-going test-marked-release test-all-on-oldest-vllm test-oldest-triton \
		test-newest-triton test-llm-compressor VLLM=$(NEWEST_VLLM)

# pytest's status 5 says that no test has both marks.
test-marked-release: granite
	$(PYTEST) -m "release and not interpreter"
	$(INTERPRET) $(PYTEST) -m "release and interpreter" || [ $$? = 5 ]

test-all-on-oldest-vllm: granite $(OLDEST_ENV)/.ready
	$(OLDEST_PYTEST) -m "not interpreter"
	$(INTERPRET) $(OLDEST_PYTEST) -m interpreter

test-oldest-triton: $(OLDEST_ENV)/.ready .venvs/triton-$(OLDEST_TRITON)/.ready
	PYTHONPATH="$(CURDIR)/.venvs/triton-$(OLDEST_TRITON)" $(OLDEST_PYTEST) $(TRITON_TESTS)

test-newest-triton: $(ENV)/.ready .venvs/triton-$(NEWEST_TRITON)/.ready
	PYTHONPATH="$(CURDIR)/.venvs/triton-$(NEWEST_TRITON)" $(PYTEST) $(TRITON_TESTS)

test-llm-compressor: $(LLM_COMPRESSOR_ENV)/.ready
	$(LLM_COMPRESSOR_ENV)/bin/pytest tests/engine/test_llm_compressor.py

fixture: $(LLM_COMPRESSOR_ENV)/.ready
	$(LLM_COMPRESSOR_ENV)/bin/python -m tests.fixtures.make_tiny_qwen3_moe tests/fixtures/tiny-qwen3-moe
	$(LLM_COMPRESSOR_ENV)/bin/python -m tests.fixtures.make_tiny_float4 tests/fixtures

# AutoAWQ and ModelOpt each need an older transformers than the others.
other-fixtures: | $(UV)
	$(WRITE_WITH) $(addprefix --with ,$(GPTQ_WRITERS)) python -m tests.fixtures.make_tiny_gptq tests/fixtures
	$(WRITE_WITH) $(addprefix --with ,$(GPTQ_WRITERS)) python -m tests.fixtures.make_tiny_autoround tests/fixtures
	$(WRITE_WITH) $(addprefix --with ,$(AWQ_WRITER)) python -m tests.fixtures.make_tiny_awq tests/fixtures
	$(WRITE_WITH) $(addprefix --with ,$(QUARK_WRITER)) python -m tests.fixtures.make_tiny_quark tests/fixtures
	$(WRITE_WITH) $(addprefix --with ,$(MODELOPT_WRITER)) python -m tests.fixtures.make_tiny_modelopt tests/fixtures

lint: $(ENV)/.ready
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy
	$(ENV)/bin/lint-imports

format: $(ENV)/.ready
	$(ENV)/bin/ruff check --fix .
	$(ENV)/bin/ruff format .

env: $(ENV)/.ready

oldest-env: $(OLDEST_ENV)/.ready

# The newest vLLM runs on the newest Python, if that can be had, and the others on the machine's.
NEW_ENV = .ci/new-env $(@D) $(if $(filter $(NEWEST_VLLM),$*),$(NEWEST_PYTHON))
INSTALL = $(UV) pip install --quiet --python $(@D)
# Now, or both test workers do it at once. uv's --compile-bytecode takes four times as many files.
COMPILE_BYTECODE = $(@D)/bin/python -m vllm_cpu_host python -c \
	'import vllm.entrypoints.cli.serve, vllm_cpu_host.worker' >/dev/null 2>&1

.venvs/vllm-%/.ready: pyproject.toml testing/cpu_host/pyproject.toml Makefile | $(UV)
	@echo "==> Installing vLLM $* into $(@D) (9 GB, the first time)"
	@$(NEW_ENV)
	@$(INSTALL) vllm==$* $(TRANSFORMERS) -e . -e testing/cpu_host --group test --group lint
	-@$(COMPILE_BYTECODE)
	@touch $@

# torch pins its own Triton, so another lies in a folder that goes in front of it. It is built for
# the Python of the environment that it runs in.
.venvs/triton-$(OLDEST_TRITON)/.ready: $(OLDEST_ENV)/.ready
.venvs/triton-$(NEWEST_TRITON)/.ready: $(ENV)/.ready
.venvs/triton-%/.ready:
	rm -rf $(@D)
	$(UV) pip install --python $(<D) --target $(@D) --no-deps triton==$*
	touch $@

$(LLM_COMPRESSOR_ENV)/.ready: pyproject.toml Makefile | $(UV)
	$(NEW_ENV)
	$(INSTALL) $(LLM_COMPRESSOR) $(TORCH) --group test
	touch $@

.venvs/uv/bin/uv:
	@$(PYTHON) -m venv .venvs/uv
	@.venvs/uv/bin/pip install --quiet --disable-pip-version-check uv==0.14.0
