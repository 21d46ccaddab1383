"""Runs a command as on a kernel that lacks some system calls: python without_calls.py 1,2 WORDS"""

import ctypes
import errno
import os
import struct
import sys

code = [(0x20, 0, 0, 0)]
for number in filter(None, sys.argv[1].split(",")):
    code += [(0x15, 0, 1, int(number)), (0x06, 0, 0, 0x50000 | errno.ENOSYS)]
code.append((0x06, 0, 0, 0x7FFF0000))
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(code), ctypes.addressof(program)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
