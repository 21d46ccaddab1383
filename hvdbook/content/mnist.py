"""Gets the full MNIST as four gzipped IDX files: from the web, or from Keras's mnist.npz."""

from __future__ import annotations

import ast
import contextlib
import gzip
import hashlib
import http.client
import io
import math
import re
import struct
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from hvdbook.errors import UserError
from hvdbook.files import write_new

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
)
# Checksums of the unpacked files, because mirrors compress them differently.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
MAX_DOWNLOAD = 50_000_000  # bytes, packed or not; the largest file has 47 MB
MAX_SAMPLES = 1_000_000  # as in the scripts
DAMAGE = (OSError, EOFError, ValueError, zlib.error)


def unpack(packed: bytes, limit: int = MAX_DOWNLOAD) -> bytes:
    """Some servers and browsers unpack a .gz file during the download, but keep its name."""
    if packed[:2] != b"\x1f\x8b":
        return packed
    return gzip.GzipFile(fileobj=io.BytesIO(packed)).read(limit)


def is_there(path: Path, digest: str, limit: int = MAX_DOWNLOAD) -> bool:
    """Whether the file exists with this content. A file with other content is an error."""
    if not path.exists():
        return False
    with contextlib.suppress(*DAMAGE):
        if hashlib.sha256(unpack(path.read_bytes(), limit)).hexdigest() == digest:
            return True
    raise UserError(
        f"{path} exists with different content, and will not be overwritten. "
        "Move it away, or choose another folder."
    )


def fetch(name: str, mirrors: Sequence[str]) -> bytes:
    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{name}.gz"
        print(f"Downloading {url}", flush=True)
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                packed = response.read(MAX_DOWNLOAD)
            if hashlib.sha256(unpack(packed)).hexdigest() != SHA256[name]:
                raise ValueError("its SHA-256 is not that of MNIST")
            return packed
        except (*DAMAGE, http.client.HTTPException) as error:
            failures.append(f"\n  {url}: {error}")
    raise UserError(
        f"cannot download {name}.gz:{''.join(failures)}\n"
        "Check the network, try another --mirror, or convert a Keras mnist.npz with --from."
    )


def download(mirrors: Sequence[str], folder: Path) -> None:
    missing = [name for name in SHA256 if not is_there(folder / f"{name}.gz", SHA256[name])]
    write_new({folder / f"{name}.gz": fetch(name, mirrors) for name in missing})


def read_array(archive: zipfile.ZipFile, key: str, item: tuple[int, ...]) -> bytes:
    """An array of whole numbers from 0 to 255, a byte each. This reads .npy without NumPy."""
    if f"{key}.npy" not in archive.namelist():
        raise ValueError(f"it has no {key}")
    with archive.open(f"{key}.npy") as file:
        magic, version, length = struct.unpack("<6sBxH", file.read(10))
        if (magic, version) != (b"\x93NUMPY", 1):
            raise ValueError(f"{key} is not a plain NumPy array")
        header = ast.literal_eval(file.read(length).decode("latin-1"))
        count, *shape = header["shape"]
        if not (kind := re.fullmatch(r"[|<](?:u1|[ui]([248]))", str(header["descr"]))):
            raise ValueError(f"{key} holds {header['descr']}, not whole numbers from 0 to 255")
        if tuple(side for side in shape if side != 1) != item or header["fortran_order"]:
            raise ValueError(f"{key} is {header['shape']}, not {(count, *item)} in C order")
        if not 0 < count <= MAX_SAMPLES:
            raise ValueError(f"{key} claims {count} samples, but must have 1 to {MAX_SAMPLES}")
        width = int(kind[1] or 1)
        size = count * math.prod(item) * width
        if len(data := file.read(size + 1)) != size:
            raise ValueError(f"the length of {key} does not fit its {count} samples")
    if any(data[byte::width].strip(b"\0") for byte in range(1, width)):
        raise ValueError(f"{key} has values outside 0 to 255")
    return data[::width]


def convert(source: Path, folder: Path) -> None:
    files = {}
    try:
        with zipfile.ZipFile(source) as archive:
            for key, split in (("train", "train"), ("test", "t10k")):
                images = read_array(archive, f"x_{key}", (28, 28))
                labels = read_array(archive, f"y_{key}", ())
                if len(images) != 28 * 28 * len(labels) or max(labels) > 9:
                    raise ValueError(f"y_{key} is not one label from 0 to 9 for each of x_{key}")
                header = struct.pack(">4I", 0x803, len(labels), 28, 28)
                files[folder / f"{split}-images-idx3-ubyte.gz"] = header + images
                header = struct.pack(">2I", 0x801, len(labels))
                files[folder / f"{split}-labels-idx1-ubyte.gz"] = header + labels
    except (*DAMAGE, zipfile.BadZipFile, struct.error, SyntaxError, KeyError, TypeError) as error:
        raise UserError(
            f"cannot convert {source}: {error}. --from takes the mnist.npz that Keras keeps in "
            "~/.keras/datasets. IDX files need no conversion: pass their folder as --data-dir."
        ) from None
    write_new(
        {
            path: gzip.compress(data, compresslevel=6, mtime=0)
            for path, data in files.items()
            if not is_there(path, hashlib.sha256(data).hexdigest(), len(data) + 1)
        }
    )
