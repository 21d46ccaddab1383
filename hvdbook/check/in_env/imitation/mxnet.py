"""Runs an MXNet script for GPUs on the CPU."""

from __future__ import annotations

from typing import Any

from hvdbook.check.in_env.imitation.claims import Claims
from hvdbook.check.in_env.observer.recorder import Recorder


def observe(mx: Any, recorder: Recorder) -> None:
    claims = Claims(recorder)
    for owner in (mx, mx.context):
        claims.say(owner, gpu=mx.cpu(), num_gpus=claims.gpus)
    claims.say(mx.test_utils, list_gpus=range(claims.gpus))
