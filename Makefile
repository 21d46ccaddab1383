# One framework only: make test FRAMEWORKS=pytorch
FRAMEWORKS ?= mxnet pytorch tensorflow
export FRAMEWORKS
PYTHON ?= python3
GPU_PYTHON ?= 3.12
HVDBOOK = $(PYTHON) -m hvdbook
TOOLS = $(HVDBOOK) exec tools --

.PHONY: test-quick test test-more test-cluster test-full test-gpu gpu-kit test-upstream horovod-tree horovod-patches pins lint docs excerpts notebooks bench setup

# Many of these tests start a new hvdbook process, so let Python cache its bytecode.
test-quick:  # the tests that need no launch and no framework
	env -u PYTHONDONTWRITEBYTECODE $(TOOLS) pytest -m quick --numprocesses 2 --dist loadgroup

test: setup test-quick  # the quick tests and the examples' core tests. Needs no root and no MPI
	$(MAKE) --jobs 2 --output-sync $(FRAMEWORKS:%=test-imported-%)
	$(TOOLS) pytest -m "core and not cluster and not full"

test-imported-%:  # calls the templates' functions inside one framework's environment
	$(HVDBOOK) exec $* -- pytest -q tests/examples/imported

test-more: setup  # the recipes, the other notebooks, the commands in the docs, and the tools' jobs
	$(TOOLS) pytest -m more

test-cluster: setup  # needs root, Open MPI, Slurm, sshd and Java: see .ci/run
	$(TOOLS) pytest -m "cluster and not full"

test-full: setup  # what CI leaves out
	$(TOOLS) pytest -m full

gpu-kit:  # downloads what test-gpu needs: make gpu-kit GPU_PYTHON=3.12
	$(PYTHON) -m scripts.gpu_tests kit --python-version $(GPU_PYTHON)

.PHONY: test-gpu-build test-gpu-api test-gpu-scripts test-gpu-recipes bench-gpu
test-gpu: test-gpu-build test-gpu-api test-gpu-scripts test-gpu-recipes  # offline, on this Python's PyTorch

test-gpu-build:
	$(PYTHON) -m scripts.gpu_tests build

test-gpu-api test-gpu-scripts test-gpu-recipes: test-gpu-%:
	$(PYTHON) -m scripts.gpu_tests run tests/gpu/test_$*.py

bench-gpu:  # after test-gpu-build: make bench-gpu PHOTOS=folder
	build/gpu/bin/python -m benchmarks.gpu $(if $(PHOTOS),--photos "$(PHOTOS)" --use-mixed-precision)

test-upstream: setup  # Horovod's own tests: make test-upstream HOROVOD=a/checkout/of/v0.28.1
	$(PYTHON) -m scripts.upstream_tests "$(HOROVOD)" $(FRAMEWORKS)

horovod-tree:  # Horovod's patched source in build/horovod, with a commit for each patch
	$(PYTHON) -m scripts.horovod_tree tree

horovod-patches:  # writes those commits back to hvdbook/engine/patches
	$(PYTHON) -m scripts.horovod_tree patches

lint:
	$(TOOLS) ruff check
	$(TOOLS) ruff format --check
	$(TOOLS) mypy
	$(TOOLS) lint-imports --no-cache

docs:  # the site, in build/site. Needs no framework
	$(TOOLS) sphinx-build --fresh-env --fail-on-warning --quiet -d build/doctrees . build/site
	@echo "Open build/site/index.html"

excerpts:  # copies the minimal scripts' code into the pages that show it
	$(TOOLS) python docs/_ext/excerpts.py

pins:  # after a change to a NAME.in: make pins NAMES=pytorch
	$(TOOLS) python -m scripts.update_pins $(NAMES)

notebooks:  # syncs the paired files and refreshes the outputs. Only some: make notebooks NOTEBOOKS=collectives
	$(TOOLS) python scripts/refresh_notebooks.py $(NOTEBOOKS)

ROUNDS ?= 5
bench:  # on an idle machine: make bench PHOTOS=folder MNIST_DIR=folder. See docs/reference/performance.md
	for name in allreduce link growth $(if $(PHOTOS),reading) training accuracy launcher prediction check sharding; do \
		$(PYTHON) -m benchmarks.$$name --rounds $(ROUNDS) || exit; done

setup:
	$(HVDBOOK) setup tools jupyter $(FRAMEWORKS)
