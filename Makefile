VENV ?= .venv
PYTHON ?= python$(shell cat .python-version)
BIN := $(VENV)/bin
LOCK := requirements.lock
DEMO := demo-$(shell date +%Y%m%d-%H%M%S)

# Trust the operating system's certificate store, as pip does.
export UV_SYSTEM_CERTS ?= true

.PHONY: demo test test-slow lint lock

demo: $(VENV)/.installed
	$(BIN)/yolonsa train data=demo.yaml scheme=ycsvr model=yolo-mnv3s imgsz=256 time=0.06 name=$(DEMO)
	$(BIN)/yolonsa export model=runs/$(DEMO)/weights/best.pt format=onnx data=demo.yaml

test: $(VENV)/.installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-slow: $(VENV)/.installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m slow

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Resolves the newest versions that pyproject.toml allows, for every platform.
lock: | $(BIN)/uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --upgrade --python $(BIN)/python \
		--python-version $(shell cat .python-version) --custom-compile-command 'make lock' --output-file $(LOCK)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --constraint $(LOCK) uv

# Without --compile-bytecode, each process recompiles torch wherever PYTHONDONTWRITEBYTECODE is set.
$(VENV)/.installed: pyproject.toml $(LOCK) | $(BIN)/uv
	$(BIN)/uv pip install -q --python $(BIN)/python --no-deps --compile-bytecode --requirements $(LOCK)
	$(BIN)/uv pip install -q --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@
