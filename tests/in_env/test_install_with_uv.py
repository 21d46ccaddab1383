"""A site's settings for pip reach uv."""

import os

import pytest

from hvdbook.in_env import install_with_uv
from tests.support.jobs import write

CONFIG = """
[global]
index-url = https://overruled.example/simple
extra-index-url =
    https://a.example/simple
    https://name:it's@b.example/simple
trusted-host = a.example
find-links = {folder} {folder}/missing
[install]
index-url = https://mirror.example/simple
[download]
no-index = true
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    path = write(tmp_path / "pip.conf", CONFIG.format(folder=tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(path))


def test_the_file_and_the_variables_count_in_pips_order(config, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_TRUSTED_HOST", "c.example")
    flags, variables = install_with_uv.for_uv(install_with_uv.pip_settings())
    assert flags == []
    assert variables["UV_INDEX_URL"] == "https://mirror.example/simple"
    assert variables["UV_EXTRA_INDEX_URL"].split() == [
        "https://a.example/simple",
        "https://name:it's@b.example/simple",
    ]
    assert variables["UV_INSECURE_HOST"] == "c.example"
    assert variables["UV_FIND_LINKS"] == str(tmp_path)
    assert install_with_uv.for_uv({"no-index": "1"})[0] == ["--no-index"]
