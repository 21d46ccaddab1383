import functools

import pytest

from hvdbook import install
from hvdbook.recipes import FRAMEWORKS
from tests.support.equivalence import train_exactly
from tests.support.jobs import CHOSEN, SCRIPTS

# These run inside each framework's environment, where the Makefile names their folder.
collect_ignore = ["imported"]


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        chosen = item.get_closest_marker("ci_only_with")
        if chosen and item.callspec.params["script"] not in chosen.args:
            item.add_marker("full")


def set_up(name):
    """Before the first launch, so that a build does not count against a job's timeout."""
    install.ensure(FRAMEWORKS[name])
    return name


@pytest.fixture(scope="session", params=CHOSEN)
def framework(request):
    return set_up(request.param)


@pytest.fixture(scope="session")
def any_framework():
    """For tests of the launcher, which is the same in all."""
    return set_up(CHOSEN[0])


@pytest.fixture(scope="session", params=SCRIPTS)
def script(request):
    set_up(SCRIPTS[request.param].framework)
    return SCRIPTS[request.param]


@pytest.fixture(params=["gloo", pytest.param("mpi", marks=pytest.mark.cluster)])
def controller(request):
    return request.param


@pytest.fixture(scope="session")
def exact_run(tmp_path_factory):
    """Each run is made once, and serves many tests."""

    @functools.cache
    def run(script, ranks, epochs):
        folder = tmp_path_factory.mktemp(f"{script.path.stem}-{ranks}-{epochs}-")
        return train_exactly(script.path, folder, ranks=ranks, epochs=epochs).ok()

    return run
