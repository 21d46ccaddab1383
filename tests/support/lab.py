"""Starts the real JupyterLab on loopback through `hvdbook lab`, or only one of its kernels."""

import contextlib
import json
import os
import queue
import re
import socket
import tempfile
import time
import urllib.request
from typing import NamedTuple

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from hvdbook.envs import install
from hvdbook.envs.specs import SPECS
from hvdbook.lab import jupyterlab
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


class Result(NamedTuple):
    error: str | None  # its name
    text: str
    messages: int
    seconds: float


class Kernel:
    """Sends cells as JupyterLab does, and is much quicker than a browser."""

    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, interrupt_after=None, delay=0.0, timeout=90):
        """Interrupts the cell `delay` seconds after its output has matched `interrupt_after`."""
        request = self.client.execute(code, stop_on_error=False)
        started_at, interrupt_at, text, messages = time.monotonic(), None, "", 0
        while True:
            assert time.monotonic() < started_at + timeout, f"The cell hangs:\n{text[-3000:]}"
            if interrupt_after is not None and re.search(interrupt_after, text):
                interrupt_after, interrupt_at = None, time.monotonic() + delay
            if interrupt_at and time.monotonic() >= interrupt_at:
                self.manager.interrupt_kernel()
                interrupt_at = None
            try:
                message = self.client.get_iopub_msg(timeout=0.002)
            except queue.Empty:
                continue
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if content.get("execution_state") == "idle":
                break
            messages += 1
            shown = content.get("text") or "".join(f"{x}\n" for x in content.get("traceback", []))
            text += re.sub(r"\x1b\[[\d;]*m", "", shown)
        reply = self.client.get_shell_msg(timeout=timeout)["content"]
        return Result(reply.get("ename"), text, messages, time.monotonic() - started_at)

    def ok(self, code, **options):
        result = self.run(code, **options)
        assert result.error is None, result.text
        return result.text


@contextlib.contextmanager
def kernel(framework, ranks, folder):
    spec = jupyterlab.kernel_spec(framework, install.ensure(SPECS[framework]), is_single=False)
    variables = {**os.environ, **jupyterlab.variables(ranks), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as sockets:
        manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel")
        manager._kernel_spec = KernelSpec(**spec)
        manager.start_kernel(env=variables, cwd=folder)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=90)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
