"""What PyTorch's short recipes share."""

MODEL = "model.pt"


def start(no_cuda: bool, guard: Callable[[int | None], None] = check_launch) -> torch.device:
    """Initialise Horovod, divide the host's cores among its ranks, and pin the device."""
    hvd.init()
    torch.set_num_threads(thread_count(hvd.local_size()))
    torch.manual_seed(hvd.rank())  # ranks start different, until the broadcast
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    guard(gpu)  # exits if the ranks are not connected, or share a GPU
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def load_tensors(split: str, device: torch.device | str) -> list[torch.Tensor]:
    """The images and the labels."""
    return [torch.from_numpy(array).to(device) for array in load_digits(split)]


def train_on_shard(
    model: nn.Module, optimizer: Optimizer, data: list, batch_size: int, epoch: int
) -> float:
    """Train for one epoch. Return the mean loss over all ranks."""
    device = next(model.parameters()).device
    images, labels = data
    losses = []
    for batch in shard(len(labels), batch_size, epoch):
        optimizer.zero_grad()
        loss = cross_entropy(model(images[batch].to(device)), labels[batch].to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return hvd.allreduce(torch.stack(losses).mean(), name="loss").item()


def take_step(model: nn.Module, optimizer: Optimizer, batch: list, batch_size: int) -> float:
    """Take one optimizer step. Return this rank's summed loss."""
    images, labels = batch
    optimizer.zero_grad()
    loss = cross_entropy(model(images), labels, reduction="sum")
    (loss / batch_size).backward()  # not the mean, so that a short batch counts for less
    optimizer.step()
    return loss.item()


def momentum_of(optimizer: Optimizer) -> dict:
    """A copy of the optimizer's state, on the CPU."""
    copies = {}
    for index, state in optimizer.state_dict()["state"].items():
        copies[index] = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
    return copies


def score(model: nn.Module, device: torch.device) -> dict:
    """Evaluate on the whole validation set, which is small. The MNIST scripts shard it."""
    return score_on(model, *load_tensors("t10k", device))


@torch.no_grad()
def score_on(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> dict:
    model.eval()
    logits = model(images)
    model.train()
    correct = (logits.argmax(1) == labels).sum().item()
    return {"val_loss": cross_entropy(logits, labels).item(), "val_accuracy": correct / len(labels)}


def save_model(model: nn.Module, path: Path) -> None:
    write_safely(path, partial(write_torch, model.state_dict()))


def weights_of(model: nn.Module) -> list[np.ndarray]:
    return [weight.detach().cpu().numpy() for weight in model.parameters()]


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    except HorovodInternalError as error:  # a traceback from every rank would hide the cause
        sys.exit(f"Look for another rank's message. {error}")
