"""Runs `uv pip install` with this environment's settings for pip, which uv does not read.

    python install_with_uv.py [words for uv]

The settings are passed as environment variables, because a mirror's URL may contain a password.
"""

from __future__ import annotations

import ast
import os
import subprocess
import sys
from pathlib import Path

SECTIONS = ("global", "install", ":env:")  # a later one overrules an earlier one
# Each setting of pip, and the variable that tells uv the same.
VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "retries": "UV_HTTP_RETRIES",
}
AS_PIP_DOES = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_SYSTEM_CERTS": "1"}
YES = ("1", "true", "yes", "on")


def pip_settings() -> dict[str, str]:
    # A quiet pip lists nothing. The variable also overrules `quiet` in a file.
    command = [sys.executable, "-m", "pip", "config", "list"]
    listing = subprocess.check_output(command, env=os.environ | {"PIP_QUIET": "0"}, text=True)
    settings = {}
    for section in SECTIONS:
        for line in listing.splitlines():
            name, _, value = line.partition("=")
            if name.startswith(f"{section}."):
                settings[name.removeprefix(f"{section}.")] = ast.literal_eval(value)
    # pip's HTTP library reads these by itself, and prefers them to the setting.
    bundle = os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("CURL_CA_BUNDLE")
    return settings | {"cert": bundle} if bundle else settings


def is_there(place: str) -> bool:
    """pip ignores a missing folder, but uv would fail on it."""
    is_local = "://" not in place or place.startswith("file://")
    return not is_local or Path(place.removeprefix("file://")).exists()


def for_uv(settings: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Returns uv's flags and its environment variables."""
    variables = dict(AS_PIP_DOES)
    for name, variable in VARIABLES.items():
        if settings.get(name):
            variables[variable] = settings[name].strip().replace("\n", " ")
    if os.path.isdir(settings.get("cert", "")):
        variables["SSL_CERT_DIR"] = variables.pop("SSL_CERT_FILE")
    places = [os.path.expanduser(place) for place in settings.get("find-links", "").split()]
    if any(map(is_there, places)):
        variables["UV_FIND_LINKS"] = ",".join(filter(is_there, places))
    flags = ["--no-index"] if settings.get("no-index", "").lower() in YES else []
    if settings.get("keyring-provider") in ("import", "subprocess"):
        flags.append("--keyring-provider=subprocess")
    return flags, variables


def main() -> None:
    flags, variables = for_uv(pip_settings())
    uv = str(Path(sys.executable).with_name("uv"))
    command = [uv, "pip", "install", "--no-config", "--python", sys.executable, *flags]
    os.execve(uv, [*command, *sys.argv[1:]], os.environ | variables)


if __name__ == "__main__":
    main()
