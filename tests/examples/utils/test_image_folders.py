"""The list of images, from folders as people have them."""

import os
import random

import pytest

from hvd_utils.images.checks import check_data
from hvd_utils.images.folders import list_folder
from tests.examples.utils.test_image_datasets import load
from tests.support.photos import save


def listing(folder, classes=()):
    classes, names, labels = list_folder(folder, classes)
    return classes, {os.fsdecode(name): classes[label] for name, label in zip(names, labels)}


def test_any_names_in_any_case_at_any_depth(tmp_path):
    names = ["a/1.JPEG", "a/2.Jpg", "a/trip/day 1/3.png", "b [c]*?/$(x) 'y\"\n.TIF", "猫/é.webp"]
    names += [os.fsdecode(b"\xff/\xe9.jpg"), "d.jpg/4.bmp", "-/--.gif"]
    for name in names:
        save(tmp_path / name)
    homes = {name: name.split("/")[0] for name in names}
    assert listing(tmp_path) == (sorted(set(homes.values())), homes)


def test_system_files_are_neither_image_nor_class(tmp_path, capsys):
    ignored = [".DS_Store", "a/._1.jpg", "a/Thumbs.db", "a/desktop.ini", "a/1.jpg:Zone.Identifier"]
    ignored += [".ipynb_checkpoints/1.jpg", "a/.ipynb_checkpoints/1-checkpoint.jpg", "a/1.xmp"]
    ignored += ["__MACOSX/a/1.jpg", "a/@eaDir/1.jpg/thumb.jpg", "$RECYCLE.BIN/1.jpg", "plot.png"]
    for name in ["a/1.jpg", "b/1.jpg", "__pycache__/x.pyc", ".Trash-1000/files/1.jpg", *ignored]:
        save(tmp_path / name)
    assert listing(tmp_path) == (["a", "b"], {"a/1.jpg": "a", "b/1.jpg": "b"})
    assert "Leaving out 1 image(s)" in capsys.readouterr().out


def test_links_are_followed_but_not_in_circles(tmp_path):
    image, root = save(tmp_path / "store/b/1.jpg"), tmp_path / "set/train"
    (root / "a").mkdir(parents=True)
    for link, target in [("a/1.jpg", image), ("b", image.parent), ("a/self", "."), ("a/up", "..")]:
        (root / link).symlink_to(target)
    (root / "a/above").symlink_to(tmp_path)
    (tmp_path / "link").symlink_to(root)
    assert listing(tmp_path / "link")[1] == {"a/1.jpg": "a", "b/1.jpg": "b"}


def test_labels_go_by_name_in_any_subset_of_the_classes(tmp_path):
    rng = random.Random(0)
    for trial in range(20):
        classes = sorted({"".join(rng.choices("aAb 1_é", k=3)) for _ in range(8)})
        homes = {f"{name}/{rng.random()}.jpg": name for name in rng.choices(classes, k=6)}
        for name in homes:
            save(tmp_path / str(trial) / name)
        found = listing(tmp_path / str(trial), classes)
        assert found == (classes, homes) and list(found[1]) == sorted(homes)


def test_a_class_from_a_mac_matches_its_usual_spelling(tmp_path):
    save(tmp_path / "cafe\u0301/1.jpg")
    assert listing(tmp_path, ["bar", "caf\xe9"])[1] == {"cafe\u0301/1.jpg": "caf\xe9"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["val/a/1.jpg", "val/c/1.jpg"], "val: training has no class 'c'. Rename or remove"),
        (
            ["val/ILSVRC2012_val_00000001.JPEG"],
            "val: it has no class folders.*Move each image into",
        ),
        (["val/n01440764.tar"], "val: it has no class folders.*Unpack"),
        ([], "No such file or directory: .*val"),
    ],
)
def test_an_unfit_folder_is_named_with_the_fix(tmp_path, files, message):
    for name in ["train/a/1.jpg", "train/b/1.jpg", *files]:
        save(tmp_path / name)
    with pytest.raises(SystemExit, match=message):
        load(tmp_path / "train", tmp_path / "val")


def test_listing_opens_no_image(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.jpg").symlink_to("nowhere")
    assert listing(tmp_path)[1] == {"a/1.jpg": "a"}


@pytest.mark.parametrize(
    ("content", "fault"),
    [([], "is empty"), ([".DS_Store"], "is empty"), (["1.cr2", "2.dng"], "only files like 1.cr2")],
)
def test_a_class_without_images_does_not_shift_the_labels(tmp_path, capsys, content, fault):
    (tmp_path / "b").mkdir()
    for name in ["a/1.jpg", "c/1.jpg", *(f"b/{name}" for name in content)]:
        save(tmp_path / name)
    with pytest.raises(ValueError, match=f"the class 'b' .*{fault}"):
        listing(tmp_path)

    assert listing(tmp_path, list("abc"))[1] == {"a/1.jpg": "a", "c/1.jpg": "c"}
    assert f"Leaving out {tmp_path}/b" in capsys.readouterr().out, "in validation, a notice will do"


def test_a_class_on_a_disk_that_has_gone_is_named(tmp_path):
    save(tmp_path / "b/1.jpg")
    (tmp_path / "a").symlink_to("unmounted/a")
    with pytest.raises(ValueError, match="'a' is a broken link"):
        listing(tmp_path)


def test_one_class_is_refused(tmp_path):
    """As when the folder above the classes is given."""
    for name in ("data/train/a/1.jpg", "data/train/b/1.jpg"):
        save(tmp_path / name)
    with pytest.raises(SystemExit, match="only one class"):
        check_data(*load(tmp_path / "data"))
