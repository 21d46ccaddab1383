"""MNIST as people have it is read; anything else is named."""

import gzip
import random
import re
import struct
import tracemalloc

import numpy as np
import pytest

from hvd_utils.mnist import read_split
from tests.support import idx

ARRAYS = idx.sample(11)
IMAGES, LABELS = idx.NAMES[:2]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def save(folder, rename=str, pack=bytes):
    for name, array in ARRAYS.items():
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx.encode(array)))
    return folder


def read(folder, classes=10):
    return [array for name in ("train", "t10k") for array in read_split(folder, name, classes)]


def assert_reads(folder):
    arrays = read(folder)
    for ours, stored in zip(arrays, ARRAYS.values()):
        np.testing.assert_array_equal(ours, stored)
    assert [array.dtype for array in arrays] == [np.float32, np.int64] * 2


def refusal(folder):
    with pytest.raises(SystemExit) as stop:
        read(folder)
    return str(stop.value)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("suffix", ["", ".gz"])  # a browser may unpack a file and keep its name
@pytest.mark.parametrize("spelling", ["-idx", ".idx"])
@pytest.mark.parametrize("place", ["", "raw/", "FashionMNIST/raw/", "{}/"])  # the last is Kaggle's
def test_every_usual_layout(tmp_path, pack, suffix, spelling, place):
    def rename(name):
        return place.format(name) + name.replace("-idx", spelling) + suffix

    assert_reads(save(tmp_path / "my data [*] é", rename, pack))


def test_stray_files_and_links(tmp_path):
    folder = save(tmp_path / "disk/raw", lambda name: name + ".gz", gzip.compress)
    save(folder)  # torchvision keeps both
    strays = [".DS_Store", f"._{IMAGES}", f"{IMAGES}.gz.part", f"{IMAGES}.md5", f"{IMAGES} (1).gz"]
    for name in [*strays, f"{IMAGES}.gz:Zone.Identifier", f"emnist-digits-{IMAGES}"]:
        (folder / name).write_bytes(b"litter")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/KMNIST").symlink_to(tmp_path / "disk")
    assert_reads(tmp_path / "data")


def test_two_data_sets_are_not_guessed_between(tmp_path):
    folders = [save(tmp_path / "MNIST/raw"), save(tmp_path / "fashion")]
    assert all(str(folder) in refusal(tmp_path) for folder in folders)
    assert_reads(save(tmp_path))  # files in the folder itself settle it


@pytest.mark.parametrize("name", idx.NAMES)
def test_a_missing_file_is_named(tmp_path, name):
    (save(tmp_path) / name).unlink()
    assert f"No {name[:-11]} IDX file in {tmp_path}" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (IMAGES, b"<html>404 Not Found</html>", "not an IDX file"),
        (IMAGES, idx.encode(ARRAYS[LABELS]), "not an IDX file"),
        (IMAGES, idx.encode(np.zeros((11, 32, 32))), "28 x 28"),
        (IMAGES, idx.encode(np.zeros((0, 28, 28))), "claims 0 samples"),
        (IMAGES, idx.encode(ARRAYS[IMAGES]) + b"\0", "length does not match"),
        (IMAGES, b"", "truncated"),
        (LABELS, idx.encode(ARRAYS[IMAGES]), "not an IDX file"),
        (LABELS, idx.encode(ARRAYS[LABELS][:-1]), "for each image"),
        (LABELS, idx.encode(ARRAYS[LABELS] + 1), "0 to 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(tmp_path, name, content, cause):
    (save(tmp_path) / name).write_bytes(content)
    message = refusal(tmp_path)
    assert str(tmp_path / name) in message and cause in message


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_off_anywhere_is_named(tmp_path, pack):
    rng = random.Random(0)
    for name in idx.NAMES:
        whole = (save(tmp_path, pack=pack) / name).read_bytes()
        for length in [*range(19), *rng.sample(range(len(whole)), 15), len(whole) - 1]:
            (tmp_path / name).write_bytes(whole[:length])
            assert str(tmp_path / name) in refusal(tmp_path)


def test_a_flipped_bit_in_a_gzipped_file_is_named(tmp_path):
    rng, path = random.Random(0), save(tmp_path, pack=gzip.compress) / IMAGES
    whole = path.read_bytes()
    for place in rng.sample(range(200, len(whole) - 10), 30):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert str(path) in refusal(tmp_path)


@pytest.mark.parametrize("count", [1_000_001, 2**32 - 1])
def test_a_huge_header_is_refused_before_memory_is_taken(tmp_path, count):
    content = struct.pack(">4I", 0x803, count, 28, 28) + bytes(10_000_000)
    (save(tmp_path) / IMAGES).write_bytes(gzip.compress(content))
    tracemalloc.start()
    message = refusal(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert re.search(f"claims {count} samples.*limit is 1 to 1000000", message)
    assert peak < 1_000_000


def test_a_git_lfs_pointer_is_named_as_one(tmp_path):
    (save(tmp_path) / IMAGES).write_bytes(LFS_POINTER)
    assert "Git LFS pointer. Run `git lfs pull`" in refusal(tmp_path)


@pytest.mark.parametrize("place", ["", "EMNIST/raw/"])
def test_emnist_gets_advice_that_works(tmp_path, place):
    save(tmp_path, lambda name: f"{place}emnist-digits-{name.replace('t10k', 'test')}")
    message = refusal(tmp_path)
    assert "To train on EMNIST" in message and "hvdbook data mnist" not in message
    assert set(re.findall(r"train-\S+-ubyte", message)) == {IMAGES, LABELS}


def test_more_classes_get_the_number_to_set(tmp_path):
    letters = np.arange(16, 27)
    (save(tmp_path) / LABELS).write_bytes(idx.encode(letters))
    assert "Set CLASSES to 27" in refusal(tmp_path)
    assert list(read(tmp_path, classes=27)[1]) == list(letters)


@pytest.mark.parametrize("name", ["qmnist-train-labels-idx2-int", "train-labels-idx2-int", LABELS])
def test_qmnists_labels_are_named_as_a_table(tmp_path, name):
    (save(tmp_path) / LABELS).unlink()
    (tmp_path / name).write_bytes(struct.pack(">3I", 0xC02, 11, 8) + bytes(11 * 8 * 4))
    message = refusal(tmp_path)
    assert "QMNIST keeps its labels in a table" in message and "new copy" not in message
