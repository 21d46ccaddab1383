"""A stand-in for NVIDIA's driver, which answers only what the guards ask it."""

import subprocess

# CARDS has a letter for each card that a process is shown, and a card's UUID is its letter.
SOURCE = """
#include <stdlib.h>
#include <string.h>
enum { SUCCESS = 0, INVALID_DEVICE = 101 };
static const char *cards(void) { return getenv("CARDS") ? getenv("CARDS") : "a"; }
int cuInit(unsigned flags) { return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = strlen(cards()); return SUCCESS; }
int cuDeviceGet(int *device, int number) {
    *device = number;
    return number < strlen(cards()) ? SUCCESS : INVALID_DEVICE;
}
int cuDeviceGetName(char *name, int length, int device) {
    strcpy(name, "Stand-in");
    return SUCCESS;
}
int cuDeviceGetUuid(char *uuid, int device) {
    memset(uuid, cards()[device], 16);
    return SUCCESS;
}
"""


def build_driver(folder):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return folder / "libcuda.so.1"
