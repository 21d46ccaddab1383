"""How the scripts tell GPUs apart, against a stand-in for the driver."""

import atexit
import ctypes
import os
import socket
import sys
from types import SimpleNamespace

import pytest

from tests.support.driver import build_driver
from tests.support.jobs import RECIPES
from tests.support.sources import definitions


@pytest.fixture(scope="module")
def elastic(tmp_path_factory):
    """The recipe's two functions. `gpu_uuid` is the same in every script."""
    driver = build_driver(tmp_path_factory.mktemp("driver"))
    with_the_stand_in = SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: ctypes.CDLL(driver)})
    names = {"atexit": atexit, "os": os, "socket": socket, "sys": sys, "ctypes": with_the_stand_in}
    names["check_size"] = lambda: None  # has its own tests
    source = definitions(RECIPES["pytorch_elastic"].path.read_text())
    exec(source["gpu_uuid"] + "\n" + source["claim_gpu"], names)
    return SimpleNamespace(**names)


def test_a_card_keeps_its_uuid_whatever_its_number(elastic, monkeypatch):
    monkeypatch.setenv("CARDS", "ab")
    first, second = elastic.gpu_uuid(0), elastic.gpu_uuid(1)
    monkeypatch.setenv("CARDS", "b")
    assert elastic.gpu_uuid(0) == second != first


def test_the_drivers_error_is_named(elastic):
    with pytest.raises(SystemExit, match="error 101 for GPU 3"):
        elastic.gpu_uuid(3)


def test_an_elastic_worker_leaves_if_another_of_its_job_has_the_card(elastic, monkeypatch):
    monkeypatch.setenv("CARDS", "ab")
    monkeypatch.setenv("HOROVOD_GLOO_RENDEZVOUS_PORT", f"first-{os.getpid()}")
    for gpu in (0, 1, None, None):
        elastic.claim_gpu(gpu)
    with pytest.raises(SystemExit, match="Another worker has this GPU"):
        elastic.claim_gpu(1)
    monkeypatch.setenv("HOROVOD_GLOO_RENDEZVOUS_PORT", f"second-{os.getpid()}")
    elastic.claim_gpu(1)
