MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
ENGINE := $(if $(shell echo '$(MODEL)' | grep -iE '[.-]gguf$$'),llamacpp,transformers)

# The tests' packages are installed uncompiled, so Python must keep what it compiles of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint quick generated bench gpu-check soak batch-memory

serve: $(VENV)/.$(ENGINE)
	$(BIN)/tokenport serve '$(MODEL)' $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

quick: lint
	$(BIN)/pytest $$(grep -rlx 'pytestmark = pytest.mark.quick' tests) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: $(VENV)/.dev
	$(BIN)/python -m tokenport.api.openapi > openapi/openapi.json
	$(BIN)/python -m tokenport.api.field_table > docs/fields.md
	$(BIN)/python -m tests.compatibility.surface

bench: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks $(ARGS)

gpu-check: $(VENV)/.dev
	$(BIN)/python -m tests.gpu_check $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks.soak $(ARGS)

batch-memory: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks.batch_memory $(ARGS)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

# pip keeps the wheel that it builds for llama.cpp in its own cache, so that happens only once.
$(VENV)/.transformers $(VENV)/.llamacpp: $(VENV)/.%: $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) --editable '.[$*]'
	touch $@

$(VENV)/.dev: $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) --no-compile --editable '.[transformers,triton,redis,parquet]' --group dev
	if command -v c++; then $(INSTALL) --editable '.[llamacpp]'; else echo 'No C++ compiler: the tests of llama.cpp will be skipped.'; fi
	touch $@
