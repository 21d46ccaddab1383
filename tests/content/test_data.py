"""`data`, against a server on loopback."""

import functools
import gzip
import hashlib
import http.server
import shutil
import threading
import zipfile

import numpy as np
import pytest

from hvdbook.content import mnist
from hvdbook.errors import UserError
from tests.support import idx
from tests.support.jobs import SAMPLE, hvdbook, write

ARRAYS = dict(zip(["x_train", "y_train", "x_test", "y_test"], idx.sample(20).values()))


@pytest.fixture
def served(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "served")


@pytest.fixture
def mirror(served, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def sample_is_mnist(monkeypatch):
    """The project ships only the sample, so its digests stand in for those of the full set."""
    digests = {n: hashlib.sha256(idx.encode(a)).hexdigest() for n, a in idx.sample().items()}
    monkeypatch.setattr(mnist, "SHA256", digests)


def assert_holds(folder, arrays):
    assert sorted(path.name for path in folder.iterdir()) == sorted(f"{n}.gz" for n in idx.NAMES)
    for name, array in zip(idx.NAMES, arrays.values()):
        assert np.array_equal(idx.decode(folder / f"{name}.gz"), array)


def test_download_falls_back_and_fetches_only_what_is_missing(
    mirror, sample_is_mnist, tmp_path, capsys
):
    mnist.download([f"{mirror}/gone", mirror], tmp_path / "out")
    assert_holds(tmp_path / "out", idx.sample())
    (tmp_path / "out" / f"{idx.NAMES[1]}.gz").unlink()
    capsys.readouterr()
    mnist.download([mirror], tmp_path / "out")
    assert capsys.readouterr().out == f"Downloading {mirror}/{idx.NAMES[1]}.gz\n"
    assert_holds(tmp_path / "out", idx.sample())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-20],
        lambda data: b"<html>Log in to use this network</html>",
        lambda data: gzip.compress(gzip.decompress(data)[:-1] + b"\xff"),
    ],
    ids=["cut off", "a web page", "one byte changed"],
)
def test_a_bad_last_file_leaves_nothing(mirror, served, sample_is_mnist, tmp_path, spoil):
    path = served / f"{idx.NAMES[-1]}.gz"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(UserError, match=f"cannot download {path.name}"):
        mnist.download([mirror], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_checks_against_the_real_digests(mirror, tmp_path):
    run = hvdbook("data", "mnist", "--mirror", mirror, cwd=tmp_path)
    run.fails_with(f"{mirror}/train-images-idx3-ubyte.gz", "not that of MNIST", "--from")
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("kind", [np.uint8, np.int64])
def test_convert_into_the_default_folder(tmp_path, save, kind):
    save(tmp_path / "mnist.npz", **{key: array.astype(kind) for key, array in ARRAYS.items()})
    for _ in range(2):  # the second time it is all there
        run = hvdbook("data", "mnist", "--from", "mnist.npz", cwd=tmp_path).ok()
        assert "--data-dir data/mnist" in run.output
        assert_holds(tmp_path / "data/mnist", ARRAYS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "it has no y_test"),
        ({"y_test": ARRAYS["y_test"][1:]}, "for each of x_test"),
        ({"y_test": ARRAYS["y_test"].astype(int) + 256}, "outside 0 to 255"),
        ({"y_test": ARRAYS["y_test"].astype(object)}, "not whole numbers"),
        ({"x_test": ARRAYS["x_test"] / 255}, "not whole numbers"),
        ({"x_test": ARRAYS["x_test"][:, :27]}, "(20, 27, 28)"),
        ({"x_test": np.asfortranarray(ARRAYS["x_test"])}, "in C order"),
    ],
)
def test_another_npz_is_named(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **{k: v for k, v in {**ARRAYS, **change}.items() if v is not None})
    hvdbook("data", "mnist", "--from", "a.npz", cwd=tmp_path).fails_with("a.npz", message)
    assert not (tmp_path / "data").exists()


def test_a_huge_or_cut_off_npz_is_refused(tmp_path):
    path = tmp_path / "a.npz"
    with zipfile.ZipFile(path, "w") as archive, archive.open("x_train.npy", "w") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 28, 28)}
        np.lib.format.write_array_header_1_0(file, header)
    hvdbook("data", "mnist", "--from", path, cwd=tmp_path).fails_with("must have 1 to 1000000")
    path.write_bytes(path.read_bytes()[:-30])
    hvdbook("data", "mnist", "--from", path, cwd=tmp_path).fails_with(f"cannot convert {path}")


def test_a_users_file_is_not_overwritten(mirror, tmp_path):
    mine = write(tmp_path / "out" / f"{idx.NAMES[2]}.gz", "mine")
    np.savez(tmp_path / "a.npz", **ARRAYS)
    for source in (["--mirror", mirror], ["--from", tmp_path / "a.npz"]):
        hvdbook("data", "mnist", mine.parent, *source).fails_with(f"{mine} exists")
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "mine"
