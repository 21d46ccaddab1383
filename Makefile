# One framework only: make test FRAMEWORKS=pytorch
FRAMEWORKS ?= mxnet pytorch tensorflow
export FRAMEWORKS
PYTHON ?= python3
HVDBOOK = $(PYTHON) -m hvdbook
TOOLS = $(HVDBOOK) exec tools --

.PHONY: test test-cluster test-full lint docs notebooks bench setup

test: setup  # needs no root and no MPI
	for name in $(FRAMEWORKS); do $(HVDBOOK) exec $$name -- pytest -q tests/imported || exit; done
	$(TOOLS) pytest -m "not cluster and not full"

test-cluster: setup  # needs root, Open MPI, Slurm and sshd: see .ci/run
	$(TOOLS) pytest -m cluster

test-full: setup  # what the other two leave out
	$(TOOLS) pytest -m full

lint:
	$(TOOLS) ruff check
	$(TOOLS) ruff format --check
	$(TOOLS) mypy

docs:  # the site, in build/site. Needs no framework
	$(TOOLS) sphinx-build --fresh-env --fail-on-warning --quiet -d build/doctrees . build/site
	@echo "Open build/site/index.html"

notebooks:  # pairs and stored outputs. Only some: make notebooks NOTEBOOKS=collectives
	$(TOOLS) python scripts/refresh_notebooks.py $(NOTEBOOKS)

ROUNDS ?= 5
bench:  # on an idle machine: make bench PHOTOS=folder MNIST_DIR=folder. See docs/performance.md
	for name in training accuracy launcher prediction; do \
		$(PYTHON) -m benchmarks.$$name --rounds $(ROUNDS) || exit; done

setup:
	$(HVDBOOK) setup tools jupyter $(FRAMEWORKS)
