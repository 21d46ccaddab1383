"""Starts the real JupyterLab on loopback, through `hvdbook lab`."""

import contextlib
import json
import socket
import urllib.request

from hvdbook.envs import install
from hvdbook.envs.specs import SPECS
from tests.support.jobs import started, wait_until

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def lab(framework, root, home, *flags):
    """Yields the server's process, a function that asks it something, and its port."""
    install.ensure(SPECS["jupyter"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path, body=None):
        url, headers = f"http://127.0.0.1:{port}{path}", {"Authorization": "token secret"}
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        with OPENER.open(request, timeout=60) as reply:
            return json.load(reply) if path.startswith("/api") else reply.url

    def answers():
        assert process.poll() is None, (home / "log").read_text()
        with contextlib.suppress(OSError):
            return ask("/api/status")

    env = {f"JUPYTER_{name}_DIR": home for name in ("CONFIG", "DATA", "RUNTIME")}
    words = ["lab", framework, "--no-cuda", "--no-browser", "--port", port, *flags]
    env["JUPYTER_TOKEN"] = "secret"
    with (
        (home / "log").open("w") as log,
        started(*words, env=env, root=root, stdout=log) as process,
    ):
        wait_until(answers)
        yield process, ask, port
