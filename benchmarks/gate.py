"""Runs one of our scripts, and holds each rank before each epoch until turns.py lets it go on.

    python gate.py ADDRESS PROGRAM [words]

An epoch begins where a function called begin_training reads the clock, as that of a Run does.
"""

import runpy
import socket
import sys
import time
from time import perf_counter


def held_clock() -> float:
    if sys._getframe(1).f_code.co_name == "begin_training":
        with socket.socket(socket.AF_UNIX) as gate:
            gate.connect(address)
            gate.recv(1)
    return perf_counter()


if __name__ == "__main__":
    address = sys.argv[1]
    sys.argv = sys.argv[2:]
    time.perf_counter = held_clock
    runpy.run_path(sys.argv[0], run_name="__main__")
