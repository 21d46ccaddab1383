"""Tells a user whose script has died of a Keras 2 idiom how to run it under Keras 2."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Mapping
from typing import IO

SWITCH = "TF_USE_LEGACY_KERAS"
HINT = (
    "hvdbook: this looks like a script for Keras 2, and it has run under Keras 3. To run it under "
    f"Keras 2, put {SWITCH}=1 before the command. That changes tf.keras and Horovod; "
    "where the script says `import keras`, write `import tf_keras as keras`."
)
KEPT_BYTES = 200_000
# The messages of the errors that such scripts end with.
IDIOMS = [
    r"Keras 3",
    r"(No module named|module|cannot import name .* from) '(tensorflow\.)?keras\b",
    r"Argument\(s\) not recognized|Unrecognized keyword arguments",
    r"unexpected keyword argument '(experimental_\w+|sample_weight_mode|workers|period)'",
    r"unexpected keyword argument '(use_multiprocessing|max_queue_size|save_format|options)'",
    r"object has no attribute '(lr|minimize|get_slot|_?compute_gradients|get_updates|ref)'",
    r"object has no attribute '(\w+_generator|reset_states|get_scaled_loss|(in|out)put_shape)'",
    r"must end in `\.(keras|weights\.h5)`|Invalid filepath extension",
    r"A KerasTensor (cannot be used|is symbolic)",
]
SIGNS = re.compile(
    rf"Error: .*({'|'.join(IDIOMS)})"
    r"|\.variables\(\).*\n(.*\n){0,2}.*'list' object is not callable"
)


def may_apply(framework: str, variables: Mapping[str, str]) -> bool:
    return framework == "tensorflow" and variables.get(SWITCH) not in ("1", "true", "True")


class Listener(threading.Thread):
    """Passes a job's stderr on as it comes, and keeps its end."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self.pipe = pipe
        self.kept = b""

    def run(self) -> None:
        while chunk := os.read(self.pipe.fileno(), 65536):
            self.kept = (self.kept + chunk)[-KEPT_BYTES:]
            # If nobody reads our stderr, the job must still be able to write.
            with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(chunk)

    def has_heard_an_idiom(self) -> bool:
        return bool(SIGNS.search(self.kept.decode(errors="replace")))
