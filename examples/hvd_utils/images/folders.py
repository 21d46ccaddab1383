"""Lists a folder that has a sub-folder of images for each class."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from hvd_utils import ranks

EXTENSIONS = re.compile(r"(?i)\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|heic|p[gp]m)$")
IGNORED_PREFIXES = (
    ".",
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)


class Listing(NamedTuple):
    classes: list[str]
    names: np.ndarray  # of bytes, because a million Python strings would be copied to each worker
    labels: np.ndarray


class ImageFolder:
    """A source of images. For another kind of storage, override `listing` and `open`."""

    def __init__(self, path: Path):
        self.path = path

    def listing(self, classes: list[str]) -> Listing:
        """Runs on rank 0. The labels follow `classes`, or the sorted folders if that is empty."""
        return list_folder(self.path, classes)

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")


def list_folder(folder: Path, classes: list[str]) -> Listing:
    found = list(walk(folder))
    names = [name for name in found if "/" in name]
    if found and not names:
        raise ValueError("it has no class folders. Move each image into a folder for its class.")
    if len(names) < len(found):
        strays = len(found) - len(names)
        ranks.log(f"Leaving out {strays} image(s) in {folder} that are in no class.")
    image_classes = [class_name(name.partition("/")[0]) for name in names]
    check_class_folders(folder, set(image_classes), gives_the_labels=not classes)
    if not names:
        raise ValueError("it has no class folders with images. Unpack any archives.")
    classes = list(classes or sorted(set(image_classes)))
    unknown = set(image_classes) - set(classes)
    if unknown:
        raise ValueError(f"training has no class {min(unknown)!r}. Rename or remove that folder.")
    label_of = {name: label for label, name in enumerate(classes)}
    return Listing(
        classes,
        names=np.array([os.fsencode(name) for name in names]),
        labels=np.array([label_of[name] for name in image_classes]),
    )


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the images at any depth, in a fixed order. Follow symlinks, but not in a loop."""
    here = folder.resolve()
    if any(path.is_relative_to(here) for path in above):
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(IGNORED_PREFIXES):
            continue
        if entry.is_dir():
            for name in walk(Path(entry), (*above, here)):
                yield f"{entry.name}/{name}"
        elif EXTENSIONS.search(entry.name):
            yield entry.name


def class_name(folder_name: str) -> str:
    """Normalise the name, because macOS encodes accents differently."""
    return unicodedata.normalize("NFC", folder_name)


def check_class_folders(root: Path, with_images: set[str], gives_the_labels: bool) -> None:
    """Reject an empty or missing class, which would shift the labels of all later classes."""
    for folder in entries(root):
        if folder.is_symlink() and not folder.exists():
            raise ValueError(f"{folder.name!r} is a broken link. Fix it, or remove it.")
        if not folder.is_dir() or class_name(folder.name) in with_images:
            continue
        others = entries(folder)
        fault = "is empty"
        if others:
            fault = f"has no known image format, only files like {others[0].name}"
        if gives_the_labels:
            raise ValueError(f"the class {folder.name!r} {fault}. Add images, or remove it.")
        ranks.log(f"Leaving out {folder}, which {fault}.")


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(IGNORED_PREFIXES))
