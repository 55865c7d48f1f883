# docs/development.rst describes the targets.

PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
ifeq ($(VERSION),)
$(error cannot run $(PYTHON): name a Python from 3.6 on with PYTHON=)
endif
VENV ?= .venv-$(VERSION)
PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check

RAY_VERSION ?= 2.61.0
RAY_PYTHON ?= python3
RAY_VENV ?= .venv-ray-$(RAY_VERSION)
RAY := $(RAY_VENV)/bin/ray
WITH_RAY := RAY_VENV=$(abspath $(RAY_VENV))
ifeq ($(shell test $(word 2,$(subst ., ,$(RAY_VERSION))) -lt 50 && echo old),old)
RAY_PACKAGES := 'ray[default]==$(RAY_VERSION)' 'click<8.2' 'setuptools<80' 'numpy<2'
else
RAY_PACKAGES := 'ray[default,train]==$(RAY_VERSION)' pandas pyarrow
endif

WORKLOADS_VENV ?= .venv-workloads
# The tests start raytop hundreds of times, and Python may have been told to keep no bytecode.
COMPILE := $(PY) -m compileall -q raytop

LINTERS := ruff==0.17.8 mypy==2.5.0 types-requests

.PHONY: help demo test test-ray test-workloads test-slurm test-examples test-install bench fuzz \
	build install fmt lint man picture clean
.DELETE_ON_ERROR:

help: ## list the targets
	@sed -n 's/^\([a-z.-]*\):.*## /\1 /p' Makefile | while read -r name text; do \
		printf '%-15s %s\n' "$$name" "$$text"; done

demo: ## watch a simulated cluster
	@if $(PYTHON) -c 'import requests' 2>/dev/null; then exec $(PYTHON) -m raytop --demo $(ARGS); \
	else $(MAKE) --no-print-directory $(VENV)/has-requests >&2 && exec $(PY) -m raytop --demo $(ARGS); fi

test: $(VENV)/has-pytest ## run the tests that need neither root nor Ray
	$(COMPILE)
	$(PY) -m pytest -n 4 $(ARGS)

test-ray: $(VENV)/has-pytest $(RAY) ## check raytop against a real Ray (root)
	$(COMPILE)
	$(PY) tests/system/lab/raylab during $(RAY_VENV) $(PY) -m pytest tests/system/ray $(ARGS)

test-workloads: $(VENV)/has-pytest $(WORKLOADS_VENV)/bin/torchrun ## judge raytop on real jobs, faulty and healthy (root)
	$(COMPILE)
	$(PY) tests/system/lab/raylab during $(WORKLOADS_VENV) --empty --profiling \
		$(PY) -m pytest tests/system/workloads $(ARGS)

# Two labs side by side: one starts Ray again and again, and the other mostly waits.
SLURM_TESTS = $(WITH_RAY) WORKLOADS_VENV=$(abspath $(WORKLOADS_VENV)) $(PY) -m pytest tests/system/slurm
test-slurm: $(VENV)/has-pytest $(RAY) $(WORKLOADS_VENV)/bin/torchrun ## check raytop and ray.sbatch against a real Slurm (root)
	$(COMPILE)
ifdef ARGS
	$(SLURM_TESTS) $(ARGS)
else
	$(SLURM_TESTS) -m starts_ray & with_ray=$$!; \
	$(SLURM_TESTS) -m 'not starts_ray'; status=$$?; wait $$with_ray && exit $$status
endif

test-examples: ## check the examples against the packages that they drive
	tests/system/examples/check.sh $(ARGS)

test-install: $(VENV)/has-pytest $(VENV)/has-build ## install raytop in every documented way, and run it
	$(PY) -m pytest tests/system/install $(ARGS)

bench: $(VENV)/has-pytest $(if $(filter 0,$(shell id -u)),$(RAY)) ## measure; as root, on a real Ray too
	$(COMPILE)
	$(WITH_RAY) $(PY) -m tests.bench $(ARGS)

fuzz: $(VENV)/has-atheris ## fuzz one parser: ARGS='prometheus 60'
	$(PY) -m tests.fuzz $(ARGS)

build: $(VENV)/has-build raytop.pyz ## make a wheel and an sdist in dist/, and raytop.pyz
	$(PY) -m build --no-isolation

raytop.pyz: $(shell find raytop .ci/pyz -name '*.py') | $(VENV)/has-pip ## make the one file that runs on any Python
	$(PY) .ci/pyz/build.py $@

install: ## install raytop with PYTHON's pip
	$(PYTHON) -m pip install .

fmt: $(VENV)/has-linters ## format the code
	$(PY) -m ruff check --fix --exit-zero --quiet
	$(PY) -m ruff format

lint: $(VENV)/has-linters ## run ruff and mypy
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

man: $(VENV)/has-requests ## write docs/raytop.1 and docs/thresholds.rst from the code
	$(PY) -m docs.manpage docs/raytop.1
	$(PY) -m docs.thresholds docs/thresholds.rst

picture: $(VENV)/has-pillow ## photograph the demo into docs/screen.png
	$(PY) docs/picture.py $(ARGS)

clean: ## remove all that these targets made, except the committed docs
	rm -rf .venv-* .cache .hypothesis .mypy_cache .pytest_cache .ruff_cache
	rm -rf build dist raytop.egg-info raytop.pyz
	find raytop tests docs examples .ci -name __pycache__ -prune -exec rm -r {} +

$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	$(if $(filter 3.6,$(VERSION)),$(PIP) pip==21.3.1)
	@touch $@

$(VENV)/has-requests: tests/requirements.txt | $(VENV)/has-pip
	$(PIP) --constraint $< requests
	@touch $@

$(VENV)/has-pytest: tests/requirements.txt | $(VENV)/has-pip
	$(PIP) --requirement $<
	@touch $@

$(VENV)/has-linters: Makefile $(VENV)/has-requests
	$(PIP) $(LINTERS)
	@touch $@

# The build is not isolated: on 3.6 that would begin with an upgrade of pip, which may fail.
$(VENV)/has-build: | $(VENV)/has-pip
	$(PIP) --upgrade build setuptools wheel
	@touch $@

$(VENV)/has-atheris: $(VENV)/has-pytest
	$(PIP) atheris
	@touch $@

$(VENV)/has-pillow: $(VENV)/has-requests
	$(PIP) pillow
	@touch $@

$(RAY):
	$(RAY_PYTHON) -m venv $(RAY_VENV)
	$(RAY_VENV)/bin/python -m pip install --quiet --disable-pip-version-check $(RAY_PACKAGES)

# Compiling all of torch and transformers takes longer than importing the part that is used.
$(WORKLOADS_VENV)/bin/torchrun:
	$(RAY_PYTHON) -m venv $(WORKLOADS_VENV)
	$(WORKLOADS_VENV)/bin/python -m pip install --quiet --disable-pip-version-check \
		--no-compile --requirement tests/system/workloads/requirements.txt
