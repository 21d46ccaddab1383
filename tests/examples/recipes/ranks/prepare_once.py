"""The recipe on a slow disk, where a file stays half written for a while, or for good."""

import io
import os
import signal
import time

import torch

from tests.examples.recipes.ranks.common import FOLDER, REST, Torch, hvd, main

save = torch.save


def slowly(data, file):
    if not hasattr(file, "write"):
        return save(data, file)
    save(data, whole := io.BytesIO())
    file.write(whole.getvalue()[:1_000_000])
    file.flush()
    if REST == ["killed"]:
        os.kill(os.getpid(), signal.SIGKILL)
    if REST == ["full"]:
        raise OSError(28, "No space left on device")
    time.sleep(1)
    file.write(whole.getvalue()[1_000_000:])


torch.save = slowly
for name in ("first", "second"):
    seen, flags = Torch(), ["--epochs", 1, "--batch-size", 200, "--cache-dir", FOLDER / "cache"]
    main(name, *flags, "--delay", 0 if REST else 4)
    seen.note(name)
    hvd.barrier()
