"""Runs one of our scripts, and holds each rank before each epoch until turns.py lets it go on.

    python gate.py SOCKET PROGRAM [words]

An epoch begins where the script reads the clock into `started`.
"""

import linecache
import re
import runpy
import socket
import sys
import time
from time import perf_counter


def held_clock() -> float:
    caller = sys._getframe(1)
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
    if caller.f_globals["__name__"] == "__main__" and re.search(r"\bstarted\b[^=]*= ", line):
        with socket.socket(socket.AF_UNIX) as gate:
            gate.connect(address)
            gate.recv(1)
    return perf_counter()


if __name__ == "__main__":
    address, sys.argv = sys.argv[1], sys.argv[2:]
    time.perf_counter = held_clock
    runpy.run_path(sys.argv[0], run_name="__main__")
