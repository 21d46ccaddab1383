"""The Python of Horovod's own release, on our compiled parts: what a cluster's Horovod does."""

import shutil

from hvdbook.envs.specs import PINS
from tests.support.jobs import hvdbook

WHERE = "import importlib.util; print(importlib.util.find_spec('horovod').origin)"


def lay_out(framework, folder):
    """Returns a folder to put first on a rank's path."""

    def python(*words):
        return hvdbook("exec", framework, "--", "python", *words, cwd=folder).ok().output

    download = ["download", "--no-deps", "--no-build-isolation", "--no-binary", "horovod"]
    python("-m", "pip", *download, "--require-hashes", "-r", PINS / "horovod.txt")
    (archive,) = folder.glob("*.tar.gz")
    python("-m", "tarfile", "--extract", archive, ".")
    (release,) = folder.glob("horovod-*/")
    ours = folder / python("-c", WHERE).splitlines()[-1]
    shutil.copy(ours.with_name("metadata.json"), release / "horovod")
    for library in ours.parent.rglob("*.so"):
        shutil.copy(library, release / "horovod" / library.relative_to(ours.parent))
    return release
