"""The recipe, with a SIGTERM to a rank or the launcher at a chosen step: `WHO STEP FLAGS...`."""

import os
import signal
import time

from tests.examples.recipes.ranks.common import FOLDER, REST, Torch, after, hvd, main

who, step, *flags = REST
seen = Torch()


def stepped(*_):
    if len(seen.batches) != int(step):
        return
    if who == str(hvd.rank()):
        os.kill(os.getpid(), signal.SIGTERM)
    elif who == "launcher":  # the test sends it, and it takes a moment to get here
        handler, came = signal.getsignal(signal.SIGTERM), []
        signal.signal(signal.SIGTERM, lambda *words: came.append(handler(*words)))
        (FOLDER / f"ready{hvd.rank()}").touch()
        while not came:
            time.sleep(0.01)


after("take_step", stepped)
try:
    main("run", *flags)
finally:
    seen.note("run")
