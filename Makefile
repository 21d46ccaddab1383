# One framework only: make test FRAMEWORKS=pytorch
FRAMEWORKS ?= mxnet pytorch tensorflow
export FRAMEWORKS
PYTHON ?= python3
HVDBOOK = $(PYTHON) -m hvdbook
TOOLS = $(HVDBOOK) exec tools --

.PHONY: test-quick test test-more test-cluster test-full test-upstream lint docs examples notebooks bench setup

# Many of these tests start the command afresh, so let Python keep its bytecode.
test-quick:  # all that needs no launch and no framework
	env -u PYTHONDONTWRITEBYTECODE $(TOOLS) pytest -m quick --numprocesses 2 --dist loadgroup

test: setup test-quick  # those, and the examples' main promises. Needs no root and no MPI
	for name in $(FRAMEWORKS); do \
		$(HVDBOOK) exec $$name -- pytest -q tests/examples/imported || exit; done
	$(TOOLS) pytest -m "core and not cluster and not full"

test-more: setup  # the recipes, the other notebooks, the pages' commands, and the tools' jobs
	$(TOOLS) pytest -m more

test-cluster: setup  # needs root, Open MPI, Slurm and sshd: see .ci/run
	$(TOOLS) pytest -m cluster

test-full: setup  # what CI leaves out
	$(TOOLS) pytest -m full

test-upstream: setup  # Horovod's own tests: make test-upstream HOROVOD=a/checkout/of/v0.28.1
	$(PYTHON) -m scripts.upstream_tests "$(HOROVOD)" $(FRAMEWORKS)

lint:
	$(TOOLS) ruff check
	$(TOOLS) ruff format --check
	$(TOOLS) mypy
	$(TOOLS) lint-imports --no-cache
	$(PYTHON) -m scripts.write_examples --check

docs:  # the site, in build/site. Needs no framework
	$(TOOLS) sphinx-build --fresh-env --fail-on-warning --quiet -d build/doctrees . build/site
	@echo "Open build/site/index.html"

examples:  # writes what the examples share into them, from scripts/support
	$(PYTHON) -m scripts.write_examples

notebooks:  # pairs and stored outputs. Only some: make notebooks NOTEBOOKS=collectives
	$(TOOLS) python scripts/refresh_notebooks.py $(NOTEBOOKS)

ROUNDS ?= 5
bench:  # on an idle machine: make bench PHOTOS=folder MNIST_DIR=folder. See docs/performance.md
	for name in training accuracy launcher prediction; do \
		$(PYTHON) -m benchmarks.$$name --rounds $(ROUNDS) || exit; done

setup:
	$(HVDBOOK) setup tools jupyter $(FRAMEWORKS)
