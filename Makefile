PYTHON ?= python3
VENV ?= .venv
# Most tests wait more than they compute, so these suit two cores.
WORKERS ?= 4
CLUSTERS ?= 3
GUESTS ?= 2
BIN := $(VENV)/bin
PROTOS := $(shell find src -name '*.proto')

.PHONY: demo test test-cluster test-kernel lint format proto schema bench soak soak-cluster

demo: $(VENV)/runtime.installed
	@$(BIN)/hardpoint demo

test: $(VENV)/dev.installed
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

# Needs root, and Debian 12 or later: see docs/development.md.
test-cluster: $(VENV)/dev.installed
	tests/cluster/lab-cluster install
	CONTAINERD=forky tests/cluster/lab-cluster install
	KUBERNETES=1.33.4 tests/cluster/lab-cluster install
	KUBERNETES=1.31.4 tests/cluster/lab-cluster install
	$(BIN)/pytest tests/cluster -n $(CLUSTERS) --dist loadgroup --no-loadscope-reorder --timeout 900 $(ARGS)

# Needs root, and Debian 12 on x86-64: see docs/development.md.
test-kernel: $(VENV)/dev.installed
	tests/kernel/lab-vm install
	$(BIN)/pytest tests/kernel -n $(GUESTS) --dist loadgroup --timeout 900 $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/dev.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

proto: $(VENV)/dev.installed
	$(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src $(PROTOS)

schema: $(VENV)/dev.installed
	$(BIN)/python -m tools.schema
	$(BIN)/python -m tools.reference

bench: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/dev.installed
	$(BIN)/pytest tests/soak tests/fuzz tests/model tests/dra/test_claims.py --soak --timeout 3600 $(ARGS)

# Needs root.
soak-cluster: $(VENV)/dev.installed
	tests/cluster/lab-cluster install
	$(BIN)/pytest tests/cluster/test_faults.py tests/cluster/test_port_moves.py tests/cluster/test_port_network.py tests/cluster/test_dra_ports.py tests/cluster/test_child_links.py --soak --timeout 3600 $(ARGS)
	$(BIN)/pytest tests/cluster/soak_cpu.py tests/cluster/soak_churn.py
	tests/kernel/lab-vm install
	$(BIN)/pytest tests/kernel/nitro/soak_kubelet.py --timeout 3600

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: requirements/%.txt requirements/runtime.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $< --editable .
	@touch $@
