# Each target makes the virtual environment and installs what it needs into it.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet
EXTRAS := s3,gcs,azure,http,sftp,hf,obstore,testing
TORCH := torch==2.13.0

# Through the environment, so that no character of a signed URL means anything to make or sh.
unexport URL
export DEMO_URL := $(value URL)
export PATH := $(BIN):$(PATH)
# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench fuzz

demo: $(VENV)/has-demo
	@$(BIN)/python examples/demo.py "$$DEMO_URL"

test: $(VENV)/has-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: $(VENV)/has-fuzz
	$(BIN)/python fuzz/run.py $(ARGS)

$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	@touch $@

$(VENV)/has-demo: pyproject.toml $(VENV)/has-pip
	$(INSTALL) --editable ".[s3,http,hf]"
	@touch $@

$(VENV)/has-bench $(VENV)/has-peers: ALSO := $(TORCH) s3fs

# s3fs allows only a few releases of botocore. Told which, pip need not try every boto3.
$(addprefix $(VENV)/has-,test lint bench fuzz peers): $(VENV)/has-%: pyproject.toml $(VENV)/has-pip
	$(INSTALL) --editable ".[$(EXTRAS)]" $(ALSO)
	$(INSTALL) --group test --group $* \
		"boto3==$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')"
	@touch $@
