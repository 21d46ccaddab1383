"""The side of reading.py in a framework's environment: our reader and its rival take turns.

    python readers.py SCRIPT TURNS FOLDER

A turn is an epoch of the training images in FOLDER, with one worker. All of it runs on one core.
"""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.stopwatch import Step, report, take_turns

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BATCH, SIDE = 32, 224
AREAS, RATIOS = (0.08, 1.0), (3 / 4, 4 / 3)


def import_script(name: str) -> Any:
    (path,) = EXAMPLES.glob(f"*/{name}.py")
    sys.path.append(str(path.parent))
    return importlib.import_module(name)


def flags_of(script: Any, *words: str) -> Namespace:
    sys.argv[1:] = words
    return script.parse_args()


def training_data(script: Any, args: Namespace) -> tuple[Any, Any]:
    """The script's data set and sampler. Every turn reads the same epoch."""
    dataset = script.load_data(args).training
    sampler = script.ShardSampler(len(dataset), args.batch_size, args.seed)
    sampler.set_epoch(0)
    return dataset, sampler


def each_batch(batches: Iterable, use: Callable[[Any], object]) -> Step:
    def epoch() -> None:
        for batch in batches:
            use(batch)

    return epoch


def pytorch_arms(script: Any, args: Namespace) -> dict[str, Step]:
    """Both feed a trivial model, as the loaders differ in where they normalise."""
    import torch
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    model = torch.nn.AvgPool2d(kernel_size=1, stride=SIDE)
    dataset, sampler = training_data(script, args)
    ours = DataLoader(dataset, batch_sampler=sampler, **script.loader_options(args))
    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(script.MEAN, script.DEVIATION)]
    folder = datasets.ImageFolder(args.train_dir, transforms.Compose(steps))
    theirs = DataLoader(folder, BATCH, shuffle=True, num_workers=1, drop_last=True)
    return {
        "ours": each_batch(ours, lambda batch: script.forward(model, batch[0], torch.float32)),
        "rival": each_batch(theirs, lambda batch: model(batch[0])),
    }


def keras_arms(script: Any, args: Namespace) -> dict[str, Step]:
    import tensorflow as tf

    def read(path: tf.Tensor) -> tf.Tensor:
        content = tf.io.read_file(path)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(content),
            bounding_boxes=tf.zeros([0, 0, 4]),
            use_image_if_no_bounding_boxes=True,
            min_object_covered=0,
            area_range=AREAS,
            aspect_ratio_range=RATIOS,
        )
        crop = tf.io.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), 3)
        return tf.image.random_flip_left_right(tf.image.resize(crop, (SIDE, SIDE)))

    dataset, sampler = training_data(script, args)
    ours = script.as_dataset(script.ThreadedLoader(dataset, sampler, args.workers), args)
    paths = [str(args.train_dir / os.fsdecode(name)) for name in dataset.names]
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    theirs = files.map(read, tf.data.AUTOTUNE).batch(BATCH, drop_remainder=True).prefetch(1)
    return {"ours": each_batch(ours, len), "rival": each_batch(theirs, len)}


def mxnet_arms(script: Any, args: Namespace) -> dict[str, Step]:
    """Both read one RecordIO file."""
    import mxnet as mx

    dataset, _ = training_data(script, args)
    args.train_dir = args.val_dir = packed = Path("images.rec")
    writer = mx.recordio.MXRecordIO(str(packed), "w")
    for name, label in list(zip(dataset.names, dataset.labels))[: len(dataset) // BATCH * BATCH]:
        content = (dataset.source.path / os.fsdecode(name)).read_bytes()
        writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, float(label), 0, 0), content))
    writer.close()

    ours = script.ThreadedLoader(*training_data(script, args), args.workers)
    theirs = mx.io.ImageRecordIter(
        path_imgrec=str(packed),
        data_shape=(3, SIDE, SIDE),
        batch_size=BATCH,
        preprocess_threads=1,
        prefetch_buffer=1,  # or it would read a short epoch ahead, during our turn
        rand_mirror=True,
        random_resized_crop=True,
        min_random_area=AREAS[0],
        max_random_area=AREAS[1],
        min_aspect_ratio=RATIOS[0],
        max_aspect_ratio=RATIOS[1],
    )

    def their_epoch() -> None:
        theirs.reset()
        for batch in theirs:
            batch.data[0].wait_to_read()

    return {"ours": each_batch(ours, len), "rival": their_epoch}


ARMS = {
    "pytorch_imagenet": pytorch_arms,
    "keras_imagenet": keras_arms,
    "gluon_imagenet": mxnet_arms,
}


def main() -> None:
    name, turns, folder = sys.argv[1:4]
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    script = import_script(name)
    script.hvd.init()
    args = flags_of(script, f"--train-dir={folder}", f"--val-dir={folder}", "--workers=1")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        report(take_turns(ARMS[name](script, args), int(turns), script.hvd), script.hvd)


if __name__ == "__main__":
    main()
