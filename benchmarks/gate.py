"""Runs one of our scripts, and holds each rank before each epoch until turns.py lets it go on.

    python gate.py SETTINGS PROGRAM [words]

An epoch begins where the script reads the clock, in the statement that has `# mark: epoch`.
SETTINGS is a JSON object: the script, that statement's lines, and the address of a socket.
"""

import json
import runpy
import socket
import sys
import time
from time import perf_counter


def held_clock() -> float:
    caller = sys._getframe(1)
    if caller.f_code.co_filename == settings["script"] and caller.f_lineno in settings["lines"]:
        with socket.socket(socket.AF_UNIX) as gate:
            gate.connect(settings["address"])
            gate.recv(1)
    return perf_counter()


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    sys.argv = sys.argv[2:]
    time.perf_counter = held_clock
    runpy.run_path(sys.argv[0], run_name="__main__")
