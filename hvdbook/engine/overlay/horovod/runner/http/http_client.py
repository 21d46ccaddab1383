"""Keeps Python objects in a job's store. Nothing is unpickled that the store has not signed."""

from __future__ import annotations

import contextlib
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Any

from horovod.runner.common.util import codec
from horovod.runner.http import _signing


def _ask(method: str, addr: str, port: int, path: str, body: bytes = b"") -> bytes:
    key = _signing.job_key()
    digest = _signing.digest_of(body)
    signature = _signing.sign_request(key, method, path, str(len(body)), digest)
    headers = {_signing.DIGEST_HEADER: digest, _signing.SIGNATURE_HEADER: signature}
    failure = f"{method} {path} failed on the job's store at {addr}:{port}"
    try:
        with contextlib.closing(HTTPConnection(addr, int(port))) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            value = response.read()
    except (OSError, HTTPException) as error:
        raise RuntimeError(f"{failure}: {error}") from error
    if response.status != HTTPStatus.OK:
        raise RuntimeError(f"{failure}: {response.reason}")
    given = response.getheader(_signing.SIGNATURE_HEADER, "")
    if method == "GET" and not _signing.agree(_signing.sign_value(key, signature, value), given):
        raise RuntimeError(f"{failure}: the answer lacks this job's signature")
    return value


def read_data_from_kvstore(addr: str, port: int, scope: str, key: str) -> Any:
    return codec.loads_base64(_ask("GET", addr, port, f"/{scope}/{key}"))


def put_data_into_kvstore(addr: str, port: int, scope: str, key: str, value: Any) -> None:
    _ask("PUT", addr, port, f"/{scope}/{key}", codec.dumps_base64(value, to_ascii=False))
