"""A pytest plugin that connects nbval to its kernel through Unix sockets.

With TCP, Jupyter picks five free ports and releases them, and the kernel binds them only once it
has started. If another rank picks one of those ports in the meantime, one of the kernels dies.
"""

import tempfile
from functools import partial

import nbval.kernel
from jupyter_client import KernelManager


def pytest_configure(config):
    sockets = tempfile.TemporaryDirectory()
    config.add_cleanup(sockets.cleanup)
    nbval.kernel.KernelManager = partial(KernelManager, transport="ipc", ip=f"{sockets.name}/k")
