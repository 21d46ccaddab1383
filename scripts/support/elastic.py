"""What the elastic recipes share."""


def claim_gpu(gpu: int | None) -> None:
    """Exit if another worker has this GPU.

    This uses no collective. On a shared GPU, NCCL would fail, and Horovod would retry for ever.
    """
    check_size()
    if gpu is None:
        return
    job = os.getenv("HOROVOD_GLOO_RENDEZVOUS_PORT") or os.getppid()
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0horovod-{job}-{gpu_uuid(gpu)}")  # only one process per host can bind it
    except OSError:
        sys.exit("Another worker has this GPU, so this one leaves. Or pass --no-cuda.")
    atexit.register(claim.close)
