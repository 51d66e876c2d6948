SHELL := bash
VENV ?= $(CURDIR)/.venv
export VENV
IN_VENV := source "$(VENV)/setup.bash" &&

.PHONY: demo test setup lint

demo: setup
	$(IN_VENV) lifelong-depth demo

test: lint
	$(IN_VENV) pytest -n 2 --dist loadgroup $(ARGS)

lint: setup
	$(IN_VENV) ruff check . && ruff format --check . && mypy

setup:
	@tools/setup.sh
