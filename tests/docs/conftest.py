import sys

import pytest

from tests.support.jobs import ROOT, hvdbook

# Sphinx, with every socket forbidden. This environment holds no framework.
OFFLINE = """
import sys
def forbid(event, args):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"the build used the network: {args}")
sys.addaudithook(forbid)
from sphinx.cmd.build import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    words = ["--fail-on-warning", "-d", folder / "doctrees", ROOT, folder / "site"]
    hvdbook(*words, command=[sys.executable, "-c", OFFLINE]).ok()
    return folder / "site"
