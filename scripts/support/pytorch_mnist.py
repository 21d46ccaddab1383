"""For PyTorch's MNIST script, and its fast and DDP variants."""


@torch.no_grad()
def count_classes(model: nn.Module, data: Data) -> int:
    """Count the model's outputs. This call also initialises any lazy layers."""
    training, _ = data
    images, _ = load_batch(training, slice(1), next(model.parameters()).device)
    model.eval()
    return model(images).shape[-1]


def save_checkpoint(
    folder: Path, model: nn.Module, optimizer: Optimizer, metrics: dict, rates: Rates
) -> None:
    content = {
        "format": FORMAT,
        "metrics": metrics,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "rates": rates.state_dict(),
    }
    write_safely(folder / CHECKPOINT, partial(write_torch, content), checksum=True)


def load_checkpoint(model: nn.Module, path: Path) -> dict:
    saved = read_torch(path)
    check_resumable(path, saved)
    model.load_state_dict(saved.pop("model"))
    return saved
