"""Other users of a host can neither read a job's variables nor use its store."""

import hashlib
import hmac
import http.client
import json
import os
import pickle
from base64 import b64encode

import pytest

from tests.support.jobs import family, finish, hvdbook, started, wait_until, write

TOKEN = 'a token\'s "value",\n$(touch leaked) é'
WAIT = """
import json, os, time
import horovod.torch as hvd
hvd.init()
with open(f"draft{hvd.rank()}", "w") as file:
    json.dump(dict(os.environ), file)
os.rename(file.name, f"ready{hvd.rank()}")
while not os.path.exists("go"):
    time.sleep(0.05)
"""
GLOO = ["horovodrun", "-np", 2, "--gloo"]
ELASTIC = ["-H", "localhost:1,127.0.0.1:1", "--min-np", 1, "--network-interface", "lo"]
JOBS = {
    "static": [*GLOO, "python", "-c", WAIT],
    "elastic": [*GLOO, *ELASTIC, "python", "-c", WAIT],
    "horovod.run": [
        *("python", "-c"),
        f"import horovod; horovod.run(lambda: exec({WAIT!r}, {{}}), num_proc=2, use_gloo=True)",
    ],
}


def variables_of_the_ranks(process, folder):
    wait_until(lambda: len(list(folder.glob("ready*"))) == 2 or process.poll() is not None)
    assert process.poll() is None, finish(process).output
    return [json.loads(path.read_text()) for path in sorted(folder.glob("ready*"))]


def ask(port, method, path, body=b"", secret=None, signed_body=None):
    headers = {}
    if secret is not None:
        digest = hashlib.sha256(body if signed_body is None else signed_body).hexdigest()
        message = f"{method} {path} {len(body)} {digest}".encode()
        signature = hmac.new(secret.encode(), message, "sha256").hexdigest()
        headers = {"Horovod-Digest": digest, "Horovod-Signature": signature}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(method, path, body, headers)
    status = connection.getresponse().status
    connection.close()
    return status


class Trace:
    """Whoever unpickles this makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", JOBS)
def test_a_store_refuses_all_that_lacks_the_jobs_signature(pytorch, tmp_path, kind):
    payload = b64encode(pickle.dumps(Trace(tmp_path / "unpickled")))
    stale = {"HOROVOD_STORE_SECRET": "of an earlier job"}
    with started("exec", pytorch, "--", *JOBS[kind], cwd=tmp_path, env=stale) as process:
        secret = variables_of_the_ranks(process, tmp_path)[0]["HOROVOD_STORE_SECRET"]
        sockets = family(process)[0].parent().net_connections()
        ports = [each.laddr.port for each in sockets if each.status == "LISTEN"]
        assert len(ports) == (2 if kind == "horovod.run" else 1)
        for port in ports:
            for path in ("/worker_addresses/localhost:0", "/runfunc_result/0"):
                assert ask(port, "PUT", path, payload) == 403
                assert ask(port, "PUT", path, payload, "of an earlier job") == 403
                assert ask(port, "PUT", path, payload, secret, signed_body=b"another") == 403
            for method in ("GET", "HEAD", "DELETE"):
                assert ask(port, method, "/runfunc/func") == 403
            assert ask(port, "GET", "/runfunc_result/0", secret=secret) == 404
            assert ask(port, "PUT", "/any/key", b"value", secret) == 200
        (tmp_path / "go").touch()
        finish(process).ok()
    assert not (tmp_path / "unpickled").exists()


IMPOSTOR = """
import sys, threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from horovod.runner.http.http_client import read_data_from_kvstore

class Impostor(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(sys.argv[1].encode())

server = HTTPServer(("127.0.0.1", 0), Impostor)
threading.Thread(target=server.serve_forever, daemon=True).start()
read_data_from_kvstore("127.0.0.1", server.server_port, "runfunc", "func")
"""


def test_an_answer_without_the_signature_is_not_unpickled(any_framework, tmp_path):
    payload = b64encode(pickle.dumps(Trace(tmp_path / "unpickled"))).decode()
    run = hvdbook("exec", any_framework, "--", "python", "-c", IMPOSTOR, payload)
    assert "the answer lacks this job's signature" in run.output
    assert not (tmp_path / "unpickled").exists()


def test_variables_reach_all_hosts_and_no_command_line(pytorch, tmp_path):
    """To Horovod 127.0.0.2 is another host. This ssh runs its command here, with no variables."""
    notes = f'echo "$last" >> {tmp_path}/sent'
    ssh = (
        f'#!/bin/sh\nfor last; do :; done\n{notes}\nexec env -i PATH=/bin:/usr/bin sh -c "$last"\n'
    )
    write(tmp_path / "bin/ssh", ssh).chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "TOKEN": TOKEN, "no.shell.name": "x"}
    hosts = ["-H", "localhost:1,127.0.0.2:1", "--disable-cache", "--network-interface", "lo"]
    command = [*GLOO, *hosts, "python", "-c", WAIT]
    with started("exec", pytorch, "--", *command, cwd=tmp_path, env=env) as process:
        here, there = variables_of_the_ranks(process, tmp_path)
        visible = " ".join(word for each in family(process) for word in each.cmdline())
        (tmp_path / "go").touch()
        finish(process).ok()
    visible += (tmp_path / "sent").read_text()
    assert here["TOKEN"] == there["TOKEN"] == TOKEN
    assert "HOROVOD_RANK=1" in visible
    assert "a token" not in visible and there["HOROVOD_STORE_SECRET"] not in visible
    assert not (tmp_path / "leaked").exists()
