"""How the scripts tell GPUs apart, against a stand-in for the driver."""

import ctypes
import os
import sys
from types import SimpleNamespace

import pytest

from hvd_utils import guards
from hvd_utils.elastic import claim_gpu
from tests.support.driver import build_driver


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return ctypes.CDLL(build_driver(tmp_path_factory.mktemp("driver")))


@pytest.fixture(autouse=True)
def with_the_stand_in(driver, monkeypatch):
    monkeypatch.setattr(
        guards, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: driver})
    )
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # so that it is put back


def test_a_card_keeps_its_uuid_whatever_its_number(monkeypatch):
    monkeypatch.setenv("CARDS", "ab")
    first, second = guards.gpu_uuid(0), guards.gpu_uuid(1)
    monkeypatch.setenv("CARDS", "b")
    assert guards.gpu_uuid(0) == second != first


def test_the_drivers_error_is_named():
    with pytest.raises(SystemExit, match="error 101 for GPU 3"):
        guards.gpu_uuid(3)


def test_an_elastic_worker_leaves_if_another_of_its_job_has_the_card(monkeypatch):
    monkeypatch.setenv("CARDS", "ab")
    monkeypatch.setenv("HOROVOD_GLOO_RENDEZVOUS_PORT", f"first-{os.getpid()}")
    for gpu in (0, 1, None, None):
        claim_gpu(gpu)
    with pytest.raises(SystemExit, match="Another worker has this GPU"):
        claim_gpu(1)
    monkeypatch.setenv("HOROVOD_GLOO_RENDEZVOUS_PORT", f"second-{os.getpid()}")
    claim_gpu(1)
