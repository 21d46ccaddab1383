"""Runs torchrun for one machine, so that the job listens on loopback only.

    python torchrun.py [torchrun's own words]

The store that torchrun would start listens on every interface, and asks for no password. In one
process, all stores with the same port share a server. So we start that server first.
"""

import os
import socket
import sys

from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

LOOPBACK = "127.0.0.1"


def main() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    listener = socket.create_server((LOOPBACK, 0))
    _, port = listener.getsockname()
    store = TCPStore(
        LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    try:
        run.main([f"--master-addr={store.host}", f"--master-port={store.port}", *sys.argv[1:]])
    except ChildFailedError:
        sys.exit(1)  # the rank has given its own message, and torchrun has named that rank


if __name__ == "__main__":
    main()
