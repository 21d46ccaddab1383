"""The commands in docs/how-to/imagenet.md that prepare data."""

import re
import shutil
import subprocess

import pytest

from tests.support import photos
from tests.support.jobs import IMAGENET, ROOT, hvdbook, train, write

BLOCKS = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/how-to/imagenet.md").read_text())
MXNET = [name for name, script in IMAGENET.items() if script.framework == "mxnet"]


def block(word):
    (text,) = [text for text in BLOCKS if word in text]
    return text


def test_sorting_a_flat_validation_folder(tmp_path):
    rows = ["ImageId,PredictionString", "v_1,n07 1 2 3 4 n07 5 6 7 8 ", "v_2,n01 1 2 3 4 "]
    write(tmp_path / "LOC_val_solution.csv", "\n".join(rows) + "\n")
    for name in ("v_1", "v_2"):
        photos.save(tmp_path / f"val/{name}.JPEG")
    subprocess.run(["sh", "-ec", block("LOC_val")], cwd=tmp_path, check=True, timeout=30)
    found = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.JPEG"))
    assert found == ["val/n01/v_2.JPEG", "val/n07/v_1.JPEG"]


@pytest.mark.parametrize("script", MXNET, indirect=True)
@pytest.mark.full
def test_packing_record_io_that_three_ranks_share_equally(script, tmp_path):
    photos.write_digits(tmp_path, train=100)
    shutil.copytree(tmp_path / "train/four", tmp_path / "val/four")
    commands = block("im2rec").replace("python3 -m hvdbook exec mxnet -- ", "")
    hvdbook("exec", "mxnet", "--", "sh", "-ec", commands, cwd=tmp_path).ok()
    flags = [*photos.small(script), "--batch-size", 17, "--epochs", 2]  # 34, 33 and 33 photos
    flags += ["--rec-train", "packed/train.rec", "--rec-val", "packed/val.rec"]
    run = train(script.path, tmp_path / "run", *flags, ranks=3, cwd=tmp_path).ok()
    assert "4 classes; samples: 100 in" in run.output
    count = len(list(tmp_path.glob("val/*/*")))
    assert [(line["step"], line["val_samples"]) for line in run.metrics] == [(1, count), (2, count)]
