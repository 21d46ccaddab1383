"""RecordIO, written by MXNet's own writer."""

import io
import os
import random

import numpy as np
import pytest

from hvd_utils.images.decoding import UnreadableImageError
from tests.support.photos import noise, save

mx = pytest.importorskip("mxnet", reason="RecordIO is MXNet's")
records = pytest.importorskip("hvd_utils.images.records")
MAGIC = b"\x0a\x23\xd7\xce"


def pack(path, samples):
    writer = mx.recordio.MXRecordIO(str(path), "w")
    for label, data in samples:
        writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, label, 0, 0), data))
    writer.close()
    return path


def listing(path, classes):
    return records.RecordFile(path).listing(classes)


def test_every_record_comes_back_whole(tmp_path):
    """The magic number within an image makes the writer cut it in parts."""
    rng = random.Random(0)
    pieces = [MAGIC, MAGIC, b"x", b"four", bytes(100)]
    blobs = [b"".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(200)]
    labels = [rng.randrange(7) for _ in blobs]
    path = pack(tmp_path / "a.rec", zip([[n] if n % 2 else n for n in labels], blobs))
    classes, names, found = listing(path, [])
    assert (classes, found.tolist()) == ([f"label {n}" for n in range(7)], labels)
    assert [records.RecordFile(path).open(name).read() for name in names] == blobs


def test_a_file_gives_the_samples_of_its_folder(images_in, tmp_path):
    paths = [save(tmp_path / f"set/{n // 3}/{n}.png", noise(30, 20, n)) for n in range(9)]
    path = pack(tmp_path / "a.rec", [(n // 3, paths[n].read_bytes()) for n in range(9)])
    for key in ((8, 3), (0, 3), (4, 3), 1, 7):
        ours, theirs = (images_in(at, "--image-size", 8)[key] for at in (path, tmp_path / "set"))
        assert all(map(np.array_equal, ours, theirs))


@pytest.mark.parametrize("size", [0, 3, 20, 90, 135, 260])
def test_a_cut_off_file_is_refused(tmp_path, size):
    os.truncate(path := pack(tmp_path / "a.rec", [(0, bytes(100))] * 2), size)
    with pytest.raises(ValueError, match=f"at byte {132 * (size > 132)}: .*Rebuild the file"):
        listing(path, [])


@pytest.mark.parametrize("label", [-1, 0.5, 2, float("nan"), [0, 1]])
def test_a_label_that_is_no_class_is_refused(tmp_path, label):
    with pytest.raises(ValueError, match="at byte 0"):
        listing(pack(tmp_path / "a.rec", [(label, b"")]), ["0", "1"])


def test_an_index_or_a_list_is_not_taken_for_records(tmp_path):
    (path := tmp_path / "a.idx").write_text("0\t0\n1\t1324\n")
    with pytest.raises(ValueError, match="no record starts there"):
        listing(path, [])


def test_a_file_whose_labels_may_have_shifted_is_refused(tmp_path):
    listing(pack(tmp_path / "gap.rec", [(0, b""), (2, b"")]), list("abc"))
    with pytest.raises(ValueError, match="fewer than 3 classes"):
        listing(pack(tmp_path / "short.rec", [(0, b""), (1, b"")]), list("abc"))


def test_a_damaged_image_is_named_by_its_position(images_in, tmp_path):
    noise(8, 8).save(photo := io.BytesIO(), "JPEG")
    path = pack(tmp_path / "a.rec", [(0, bytes(100)), (1, photo.getvalue()[:300])])
    with pytest.raises(UnreadableImageError, match=f"Cannot read {path}/132"):
        images_in(path)[1]


@pytest.mark.parametrize("pair", [("--train-dir", "--rec-val"), ("--val-dir", "--rec-train")])
def test_numbers_are_not_matched_with_names(example, flags, tmp_path, pair):
    args = flags(pair[0], tmp_path, pair[1], pack(tmp_path / "a.rec", [(0, b"")]))
    with pytest.raises(SystemExit, match="must both be RecordIO files, or neither"):
        example.load_data(args)


@pytest.mark.parametrize(
    ("val_folders", "is_sound"),
    [
        ("cat dog fox", True),
        ("val/cat val/dog val/fox", True),
        (". . .", True),
        ("ant cat dog", False),
    ],
)
def test_a_class_has_one_label_in_both_splits(example, flags, tmp_path, val_folders, is_sound):
    for split, folders in (("train", "cat dog fox"), ("val", val_folders)):
        lines = [f"{n}\t{n:f}\t{folder}/{n}.jpg\n" for n, folder in enumerate(folders.split())]
        (tmp_path / f"{split}.lst").write_text("".join(lines))
        pack(tmp_path / f"{split}.rec", [(n, b"") for n in range(3)])
    args = flags("--rec-train", tmp_path / "train.rec", "--rec-val", tmp_path / "val.rec")
    if is_sound:
        assert len(example.load_data(args).classes) == 3
    else:
        with pytest.raises(SystemExit, match="the class 'cat' has another label in"):
            example.load_data(args)
