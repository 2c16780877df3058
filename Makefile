PYTHON ?= python3
# pfl runs on no later Python.
PEERS_PYTHON ?= python3.11
BIN := .venv/bin

.PHONY: demo test lint bench install

demo: install
	$(BIN)/fleetlearn compare demo --methods local,gossip,lbchat,convoy

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/blazefl-installed .venv-peers/installed
	$(BIN)/python benchmarks/speed/training.py
	$(BIN)/python benchmarks/speed/commands.py
	$(BIN)/python benchmarks/speed/scale.py

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps pytorch-ood  # a test needs it, but none of its other dependencies
	touch $@

# BlazeFL needs Python 3.14, so it cannot share the other peers' environment.
.venv/blazefl-installed: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt "blazefl[contrib]==3.0.0"
	touch $@

.venv-peers/installed: benchmarks/speed/peers.txt
	$(PEERS_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
