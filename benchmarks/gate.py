"""Runs a Python program, and holds it before each line of metrics until turns.py lets it go on.

python gate.py SOCKET PROGRAM [words]
"""

import os
import runpy
import socket
import sys


def hold(event: str, details: tuple) -> None:
    if event == "open" and str(details[0]).endswith("metrics.jsonl") and details[2] & os.O_APPEND:
        with socket.socket(socket.AF_UNIX) as gate:
            gate.connect(address)
            gate.recv(1)


if __name__ == "__main__":
    address, sys.argv = sys.argv[1], sys.argv[2:]
    sys.addaudithook(hold)
    runpy.run_path(sys.argv[0], run_name="__main__")
