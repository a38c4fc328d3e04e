# The local Triton needs Python 3.11 or 3.12.
supported = $(1) -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null
PYTHON ?= $(shell for p in python3 python3.12 python3.11; do $(call supported,$$p) && echo $$p && break; done)
BIN := .venv/bin
SDCP := $(BIN)/sdcp
INSTALLED := .venv/installed
PROMPT ?= Write a Python function that checks whether a number is prime, and explain it.
export PROMPT

.PHONY: help install demo up down status logs bench overhead savings gpu-check lint test simulate chaos soak

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-9s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
	@echo 'Pass flags in ARGS, as in: make up ARGS="--verifiers 2"'

demo: $(INSTALLED) ## Start a cluster, stream one answer, and stop it
	@if $(SDCP) status >/dev/null 2>&1; then $(SDCP) generate "$$PROMPT"; else \
		$(SDCP) up --detach $(ARGS) && trap '$(SDCP) down' EXIT && trap 'exit 130' INT TERM && \
		printf '\n> %s\n\n' "$$PROMPT" && $(SDCP) generate "$$PROMPT"; fi

up: $(INSTALLED) ## Start a cluster in the background
	@$(SDCP) up --detach $(ARGS)

down: $(INSTALLED) ## Stop it
	@$(SDCP) down

status: $(INSTALLED) ## Show its instances
	@$(SDCP) status $(ARGS)

logs: $(INSTALLED) ## Show the end of its logs
	@$(SDCP) logs $(ARGS)

bench: $(INSTALLED) ## Measure it, with and without speculation, and beside PEER=URL
	@if ! $(SDCP) status >/dev/null 2>&1; then \
		$(SDCP) up --detach && trap '$(SDCP) down' EXIT && trap 'exit 130' INT TERM || exit; fi; \
		$(SDCP) bench --baseline --report build/bench $(if $(PEER),--peer $(PEER)) $(ARGS)

overhead: $(INSTALLED) ## Measure a round beside its bare calls, and its cost to each role
	$(BIN)/python -m tests.overhead
	$(BIN)/python -m tests.overhead.costs

savings: $(INSTALLED) ## Measure what the cache saves and costs, with the default models
	$(BIN)/python -m tests.cluster.savings

# It downloads nothing, so without .venv it takes the packages of the Python at hand.
gpu-check: ## Check and time the GPU path; without a GPU, a reduced check
	@PYTHONPATH=models:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON),python3) -m sdcp_models.gpu.check $(ARGS)

test: $(INSTALLED) ## Run the whole test suite
	@scripts/install-test-tools $(BIN)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: $(INSTALLED) ## Run ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: $(INSTALLED) ## Run 10,000 seeds of the fault simulation
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: $(INSTALLED) ## Inject 200 faults into a real cluster, and compare every answer
	$(BIN)/python -m tests.cluster.chaos $(ARGS)

soak: $(INSTALLED) ## Serve 5,000 sessions, and check that nothing is left behind
	$(BIN)/python -m tests.cluster.soak $(ARGS)

install: $(INSTALLED) ## Create .venv, with sdcp, Triton and etcd in it

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" && $(call supported,$(PYTHON)) || { \
		echo "sdcp needs Python 3.11 or 3.12. Install one, then run: make install PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	scripts/install-etcd $(BIN)
	@touch $@
