"""The preloaded library must not harm the process that it watches."""

import os
import subprocess
import sys

from hvdbook.check import shelter

# Prints how much of its stack a signal handler uses, for a first write to a file and a second.
DEPTHS = """
import ctypes, faulthandler, signal, sys

SIZE = 2**18
faulthandler.register(signal.SIGUSR1, sys.stderr)
signal.raise_signal(signal.SIGUSR1)  # so that the loader has found all that the handler needs
open(sys.argv[1] + "/earlier", "wb", buffering=0).write(b"and all that a first write needs")
file = open(sys.argv[1] + "/stacks", "w")
faulthandler.register(signal.SIGUSR1, file)
stack = ctypes.create_string_buffer(SIZE)
ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, SIZE), None)
for _ in range(2):
    ctypes.memset(stack, 1, SIZE)
    signal.raise_signal(signal.SIGUSR1)
    print(len(stack.raw.lstrip(b"\\1")))
"""


def test_a_first_write_needs_no_more_of_a_signal_handlers_stack(tmp_path, monkeypatch):
    """Python puts that stack on the heap, where an overflow damages the script's objects."""
    monkeypatch.setenv("HVDBOOK_HOME", str(tmp_path))
    variables = {"LD_PRELOAD": str(shelter.library()), "HVDBOOK_CHECK_FOLDER": str(tmp_path)}
    command = [sys.executable, "-B", "-c", DEPTHS, tmp_path]
    output = subprocess.check_output(command, env=os.environ | variables, timeout=30)
    first, second = map(int, output.split())
    assert 0 < first == second < 2**15
