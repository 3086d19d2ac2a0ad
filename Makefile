PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install models demo test test-fast test-full test-gpu test-awq bench-gpu lint pins

install: .venv/.installed

.venv/.installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements-dev.txt)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# Tests run offline, so the one real model that they use is fetched first.
models: install
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -c "from huggingface_hub import snapshot_download; \
	snapshot_download('$(MODEL)', allow_patterns=['*.json', '*.txt', 'model.safetensors'])"

demo: install
	$(BIN)/python main.py fresh=true

test: models
	$(PYTEST) -m "not full" --cov --cov-report=term:skip-covered

test-fast: install
	$(PYTEST) -m "not slow and not full and not gpu"

test-full: models
	$(PYTEST)

test-gpu: install
	$(BIN)/pytest -m gpu

# Under ten minutes, with no download.
bench-gpu: install
	$(BIN)/python -m benchmarks.gpu

# The awq extra pins NumPy below what the rest uses, so it gets an environment of its own.
test-awq:
	$(PYTHON) -m venv .venv-awq
	.venv-awq/bin/pip install --quiet $$(grep '^torch==' requirements-dev.txt)
	.venv-awq/bin/pip install --quiet pytest --editable '.[train,awq]'
	.venv-awq/bin/pytest tests/training/test_prequantized.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites both requirements files from the versions in .venv.
pins:
	$(BIN)/python .ci/pins.py
