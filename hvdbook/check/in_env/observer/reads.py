"""Notes when the rank reads a file, so that the judge can see a race with another rank's write.

The sandbox sees only changes: to pause every open() would slow down imports and data loaders.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from hvdbook.check.in_env.observer.hooks import after_import
from hvdbook.check.in_env.observer.recorder import Recorder, stack
from hvdbook.check.places import OF_A_LIBRARY, place
from hvdbook.wrapping import around

COMPILED_READERS = {
    "h5py._hl.files": "make_fid",
    "mxnet.ndarray.utils": "load",
    "safetensors.torch": "load_file",
}
MOST_READS = 20_000
MOST_FILES_OF_A_LINE = 200  # a line that opens more is reading a data set


class Reads:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.count = 0
        self.files_of: Counter[str] = Counter()

    def audit(self, event: str, arguments: tuple) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.note(arguments[0])
        elif event in ("fcntl.flock", "fcntl.lockf"):
            self.recorder.waited_at = self.recorder.moment

    def note(self, file: Any) -> None:
        """A rank that has slept or taken a lock is taken to have waited for the writer."""
        recorder = self.recorder
        if not (isinstance(file, (str, bytes, os.PathLike)) and recorder.is_the_rank):
            return
        path = os.fsdecode(file)
        is_code = path.endswith((".py", ".pyc")) or OF_A_LIBRARY.search(path)
        if is_code or self.count >= MOST_READS or recorder.waited_at == recorder.moment:
            return
        self.count += 1
        callers = stack()
        self.files_of[place(callers)] += recorder.is_news("read", path)
        if self.files_of[place(callers)] <= MOST_FILES_OF_A_LINE:
            path = os.path.realpath(path)
            recorder.emit("read", path=path, moment=recorder.moment, stack=callers)

    def open_natively(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        """Python is not told of a file that compiled code opens."""
        if args:
            self.note(args[0])
        return original(*args, **kwargs)


def observe(recorder: Recorder) -> None:
    reads = Reads(recorder)
    sys.addaudithook(reads.audit)
    for module, function in COMPILED_READERS.items():
        after_import(module, partial(around, name=function, replacement=reads.open_natively))
