PYTHON ?= python3
TARGET ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Of the host that the bundle is for.
BUNDLE_PYTHON ?= 3.12
BUNDLE_MACHINE ?= x86_64
BIN := .venv/bin
QUICK := speculation kv ops text released $(patsubst %,engine/test_%.py,same_tokens trees requests stopping fair_shares)

.PHONY: demo quick test test-slow kernels sanitized arm bundle lint install

demo: install
	$(BIN)/saguaro generate $(TARGET) "Why is the sky blue?" --draft $(DRAFT) --mode ssd --temperature 0 --max-tokens 96 </dev/null
	$(BIN)/saguaro bench $(TARGET) --draft $(DRAFT) --num-prompts 3 --max-tokens 32

quick: install
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(addprefix tests/,$(QUICK))

test: install
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" --durations=20

test-slow: install
	$(BIN)/pytest -n 2 -m slow

kernels: arm sanitized

sanitized: install
	tests/native/check-sanitized

arm:
	tests/native/check-arm

bundle:
	$(PYTHON) -m benchmarks.gpu.bundle --python $(BUNDLE_PYTHON) --machine $(BUNDLE_MACHINE)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/built

.venv/ready: requirements-dev.txt Makefile
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	@# The oracle of DFlash. It pins packages that the tests do not need.
	$(BIN)/pip install --quiet --no-deps dflash==0.1.0
	touch $@

.venv/built: .venv/ready pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@
