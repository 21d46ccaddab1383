"""A site's settings for pip reach uv."""

import os

import pytest

from hvdbook.envs.in_env import install_with_uv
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


@pytest.mark.parametrize("place", ["variable", "file"])
def test_a_quiet_pip_still_gives_its_mirror(config, tmp_path, monkeypatch, place):
    if place == "variable":
        monkeypatch.setenv("PIP_QUIET", "1")
    else:
        write(tmp_path / "pip.conf", CONFIG.replace("[global]", "[global]\nquiet = 2"))
    assert install_with_uv.pip_settings()["index-url"] == "https://mirror.example/simple"


@pytest.mark.parametrize("name", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_bundle_of_certificates_is_used_as_pip_uses_it(config, tmp_path, monkeypatch, name):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    for value, variable in ((tmp_path / "site.pem", "SSL_CERT_FILE"), (tmp_path, "SSL_CERT_DIR")):
        monkeypatch.setenv(name, str(value))
        assert install_with_uv.for_uv(install_with_uv.pip_settings())[1][variable] == str(value)
