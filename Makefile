PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# pip would compile on one core. torch ships a few files for newer Pythons, which fail harmlessly.
COMPILE := $(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true
# The tests start hundreds of processes, and each would compile rollq again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup dev demo demo-agent test test-whole lint

# What it takes to run rollq: the virtual environment and nats-server.
setup: $(VENV)/.setup
	@scripts/get-program nats $(VENV)

# The same, with the test tools, PostgreSQL, PgBouncer, MinIO and Chromium.
dev: setup $(VENV)/.dev
	@scripts/get-program postgres $(VENV)
	@scripts/get-program pgbouncer $(VENV)
	@scripts/get-program s3 $(VENV)
	@scripts/get-deploy-tools render
	@scripts/get-program chromium $(VENV)

$(VENV)/.setup: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[torch]'
	@$(COMPILE)
	@touch $@

$(VENV)/.dev: $(VENV)/.setup
	$(PIP) --editable '.[torch,data,analysis,dev]'
	@$(COMPILE)
	@touch $@

demo: setup
	$(BIN)/python examples/demo/run.py

demo-agent: setup
	$(PIP) openai
	$(BIN)/python examples/agent/run.py

PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal
# Each of these starts a whole system or a browser. Together they take a third of the suite's time.
WHOLE := $(wildcard tests/chaos tests/deploy tests/*/test_whole_runs.py tests/ui/test_browser*.py \
	tests/docs/test_demo.py tests/upgrade/test_examples.py)

test: dev
	$(PYTEST) $(addprefix --ignore=,$(WHOLE)) $(ARGS)

test-whole: dev
	$(PYTEST) $(WHOLE) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The first run also installs the peers, in .venv-peers. ARGS=--help lists the flags.
.PHONY: bench
bench: setup $(VENV)/.dev
	@scripts/get-program postgres $(VENV)
	@scripts/get-program s3 $(VENV)
	$(BIN)/python -m benchmarks $(ARGS)

# The long run of the fault suite; docs/internals/testing.md describes it. ARGS=--help lists the flags.
# NATS=current runs it on the current nats-server instead of the system's.
.PHONY: chaos
chaos: dev
	$(if $(filter current,$(NATS)),PATH="$$(scripts/get-systems nats)/bin:$$PATH" && )$(BIN)/python -m tests.chaos $(ARGS)

# The model test with many more seeds. ARGS=--help lists the flags.
.PHONY: model
model: dev
	$(BIN)/python -m tests.model $(ARGS)
	$(if $(ARGS),,ROLLQ_TEST_SEEDS=1000:100 $(BIN)/pytest --timeout=0 tests/progress/test_progress.py tests/model/test_experiment_model.py)

# Half an hour of light load, and whether the worker's memory and the tables level off.
.PHONY: soak
soak: dev
	$(BIN)/python -m tests.chaos.soak $(ARGS)

# The lowest versions that pyproject.toml allows, other servers, and full disks. ARGS chooses among them.
.PHONY: test-systems
test-systems: dev
	scripts/test-systems $(VENV) $(ARGS)

# Has a real kube-apiserver, Compose, promtool and actionlint check deploy/ and the workflow.
.PHONY: check-deploy
check-deploy: setup $(VENV)/.dev
	@scripts/get-deploy-tools check
	$(BIN)/pytest tests/deploy/check_with_tools.py

# Builds an environment for each training framework and one for the inference engines, and runs their tests.
.PHONY: test-integrations
test-integrations: setup
	scripts/test-integrations $(ARGS)
