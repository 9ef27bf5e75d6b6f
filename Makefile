# `make demo` and `make test` install what they need into .venv.
# With `VENV=` they install nothing, and use the Python that is on the path.

PYTHON ?= python3
VENV ?= .venv
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -o '^[0-9]\+')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo ,cuda || echo ,cuda12))
EXTRAS ?= dev$(CUDA)
PROJECT := --editable '.[$(EXTRAS)]'

ifeq ($(VENV),)
export PYTHONPATH := $(CURDIR)
else
INSTALLED := $(VENV)/.installed
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif
RUN := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
PYTEST := $(RUN) -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=worksteal

.PHONY: demo test test-slow lint install real

demo: install
	$(RUN) examples/demo.py

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	PYTHONPATH=. $(if $(VENV),$(VENV)/bin/)lint-imports

install: $(INSTALLED)

# What `python -m bench @real` needs. The pinned packages go in a folder apart, which only the bench puts on its path.
real: install
	$(RUN) -m pip install --quiet --editable '.[real]'
	$(RUN) -m pip install --quiet --no-deps --upgrade --target .real --requirement bench/real/packages.txt

# uv saves two minutes, but only pip reads a mirror from pip's own settings.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hlo-jit needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet uv
	$(RUN) -m uv pip install --quiet $(PROJECT) || $(RUN) -m pip install --quiet $(PROJECT)
	touch $@
