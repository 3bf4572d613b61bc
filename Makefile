# Each target sets up .venv first. TORCH chooses the build, as in: TORCH=torch==2.13.0 make test
TORCH ?= torch>=2.11
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready-$(shell echo '$(TORCH)' | cksum | cut -d' ' -f1)

# Compiling only the modules that get imported, once, saves minutes over compiling all at install.
export PYTHONDONTWRITEBYTECODE :=
INSTALL := $(BIN)/pip install --quiet --no-compile
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

VERSIONS ?= 2.11.0 2.13.0 2.14.1 2.16.0
tests_named = $(foreach name,$(1),$(wildcard tests/test_$(name).py tests/*/test_$(name).py))
SELECTION ?= $(call tests_named,release op gate placement torch_tools compile backend rewrites hazards bag_misuse launches) \
	tests/deferred tests/sharded_bags tests/compiler/test_divergences.py tests/divergence/test_divergence_graphs.py
QUICK := $(call tests_named,release spec op gate declared_options options logit_options errors schedule \
	token_edge_cases bags ranking sampled deepspeed nn gains softmax_rewrites patterns escapes)

.PHONY: test test-quick versions plans architectures stress sanitize lint demo benchmark

test: $(READY)
	$(PYTEST) $(ARGS)

test-quick: $(READY)
	$(PYTEST) $(QUICK) $(ARGS)

versions:
	set -e; for version in $(VERSIONS); do \
		$(MAKE) test TORCH=torch==$$version VENV=$(VENV)-$$version ARGS="$(SELECTION) $(ARGS)"; \
	done

plans: $(READY)
	$(BIN)/python tests/support/fit.py --triton 3.6.0 3.8.0 3.9.0 $(ARGS)

architectures: $(READY)
	$(BIN)/python tests/support/architectures.py $(ARGS)

stress: $(READY)
	$(PYTEST) --stress tests/test_stress.py tests/deferred/test_random_programs.py $(ARGS)

# Without the caching allocator, a stray access cannot land in memory that PyTorch happens to own.
sanitize: $(READY)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(BIN)/python -m pytest \
		-k '(kernels or weight_sums or saved_logits or fp8_recipe) and ((divergence and each_schedule) or (test_support and shapes) or test_collection.py or 16_bit_tables or random_shapes or random_calls or odd_sizes or wide_tiles or few_tokens or widths or chunks or blocks or each_tiling or overwrite_input or apart or borrow or do_not_all_fit or three_matmuls or max_norm or long_rows or any_dim)'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(READY)
	$(BIN)/python -m examples.train_language_model $(ARGS)

benchmark: $(READY)
	$(INSTALL) --editable '.[peers]'
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '$(TORCH)'
	$(INSTALL) --editable '.[dev]'
	rm -f $(VENV)/ready-*
	touch $@
