"""Signs what goes to a job's store and what comes back, with a secret of that job.

common/gloo/signing.h does the same for the ranks' C++. A request's signature covers its body
through a digest in a header, so the store reads no body that a stranger sends.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import io
import os
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from horovod.runner.common.util import secret

SECRET_VARIABLE = "HOROVOD_STORE_SECRET"
DIGEST_HEADER = "Horovod-Digest"
SIGNATURE_HEADER = "Horovod-Signature"


def renew_secret() -> None:
    os.environ[SECRET_VARIABLE] = secret.make_secret_key().hex()


def secret_variable() -> dict[str, str]:
    """For a launcher to give to its ranks. The secret is made if there is none."""
    if not os.environ.get(SECRET_VARIABLE):
        renew_secret()
    return {SECRET_VARIABLE: os.environ[SECRET_VARIABLE]}


def job_key() -> bytes:
    """In a process that has been given no secret, one that no store will accept."""
    return secret_variable()[SECRET_VARIABLE].encode()


def digest_of(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def sign(key: bytes, *words: str) -> str:
    return secret.compute_digest(key, " ".join(words).encode()).hex()


def sign_request(key: bytes, method: str, path: str, length: str, digest: str) -> str:
    return sign(key, method, path, length, digest)


def sign_value(key: bytes, request_signature: str, value: bytes) -> str:
    return sign(key, request_signature, digest_of(value))


def agree(expected: str, given: str) -> bool:
    return hmac.compare_digest(expected.encode(), given.encode())


class SignedRequestHandler(BaseHTTPRequestHandler):
    """Only a request with the right signature reaches do_GET and its siblings."""

    def handle(self) -> None:
        # An elastic worker may die before its answer comes. The launcher reports that by itself.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        body = self.verified_body()
        if body is None:
            self.send_error(HTTPStatus.FORBIDDEN, "The request lacks this job's signature")
            return False
        self.rfile.close()
        self.rfile = io.BytesIO(body)
        return True

    @property
    def key(self) -> bytes:
        return self.server.key  # type: ignore[attr-defined]

    def verified_body(self) -> bytes | None:
        length = self.headers.get("Content-Length", "0")
        digest = self.headers.get(DIGEST_HEADER, "")
        expected = sign_request(self.key, self.command, self.path, length, digest)
        if not agree(expected, self.headers.get(SIGNATURE_HEADER, "")):
            return None
        body = self.rfile.read(int(length))
        return body if agree(digest_of(body), digest) else None

    def send_signature(self, value: bytes) -> None:
        signature = sign_value(self.key, self.headers[SIGNATURE_HEADER], value)
        self.send_header(SIGNATURE_HEADER, signature)
