PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := -m pytest --numprocesses 4 --dist worksteal
# The tests that run other people's packages through our seams.
INTEGRATION ?= tests/adapters tests/foreign tests/jobs tests/lightning tests/pytorch tests/test_registration.py

# Container images often set it, and then each of the suite's many processes compiles our source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-slow fuzz test-versions test-oldest test-newest

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python $(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for os in linux darwin win32; do $(BIN)/mypy --platform $$os --cache-dir .mypy_cache/$$os || exit; done
	$(BIN)/lint-imports

test-slow: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 -m slow

fuzz: $(READY)
	FUZZ_SECONDS=$${FUZZ_SECONDS:-10} $(BIN)/python -m pytest tests/fuzz

test-versions: test-oldest test-newest

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed '1,/^\[project]/d' pyproject.toml | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/' >.venv-oldest/floors.txt
	.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/floors.txt --editable ".[dev]"
	$(call integration,.venv-oldest)

test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable ".[dev]"
	$(call integration,.venv-newest)

define integration
	$(1)/bin/python -m pip list 2>/dev/null | grep -E '^(accelerate|lightning|torch|transformers) '
	$(1)/bin/python $(PYTEST) $(INTEGRATION)
endef

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
