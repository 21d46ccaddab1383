"""The ImageNet scripts' readers against each framework's usual loader, on one core.

    python3 -m benchmarks.reading [NAME...] --photos DIR [--rounds 5]

The rivals are the loader of pytorch/examples, tf.data with decode_and_crop_jpeg, and MXNet's
ImageRecordIter: see readers.py. DIR has a folder of JPEGs for each class.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks import allreduce
from benchmarks.allreduce import Contest
from benchmarks.common import add_photos, main_with
from hvdbook.errors import UserError


def reader(script: str, framework: str, least_speed: float) -> Contest:
    launch = f"-np 1 --framework {framework}"
    return Contest(script, 5, launch, "rival", {"ours": least_speed}, ranks_side="readers.py")


CONTESTS = {
    "pytorch": reader("pytorch_imagenet", "pytorch", 2.0),
    "keras": reader("keras_imagenet", "tensorflow", 1.0),
    "mxnet": reader("gluon_imagenet", "mxnet", 1.0),
}


def bench(args: argparse.Namespace, folder: Path) -> None:
    if not args.photos:
        raise UserError("this needs --photos, or PHOTOS: a folder of JPEGs for each class.")
    photos = args.photos.absolute()
    contests = {name: replace(each, path=photos) for name, each in CONTESTS.items()}
    allreduce.compare(contests, args, folder)


if __name__ == "__main__":
    main_with(bench, __doc__, list(CONTESTS), add_photos)
