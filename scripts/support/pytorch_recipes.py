"""What PyTorch's short recipes share."""


def start(no_cuda: bool) -> torch.device:
    """Init, share the host's cores, and pin the device."""
    hvd.init()
    check_size()
    torch.set_num_threads(thread_count(hvd.local_size()))
    torch.manual_seed(hvd.rank())  # so that it takes the broadcast to make the ranks equal
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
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
    """One epoch. Returns the mean loss of all ranks."""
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


def next_batch(count: int, batch_size: int, epoch: int, done: int) -> tuple[np.ndarray, int]:
    """This rank's next samples, and how many all ranks take. An epoch's last step may be short."""
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: alike on all ranks
    global_batch = order[done : done + hvd.size() * batch_size]
    return global_batch[hvd.rank() :: hvd.size()], len(global_batch)


def take_step(model: nn.Module, optimizer: Optimizer, batch: list, batch_size: int) -> float:
    """Returns this rank's summed loss."""
    images, labels = batch
    optimizer.zero_grad()
    loss = cross_entropy(model(images), labels, reduction="sum")
    (loss / batch_size).backward()  # not the mean: a short batch must count for less
    optimizer.step()
    return loss.item()


def momentum_of(optimizer: Optimizer) -> dict:
    """A copy of the optimizer's state, on the CPU."""
    copies = {}
    for index, state in optimizer.state_dict()["state"].items():
        copies[index] = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
    return copies


@torch.no_grad()
def score(model: nn.Module, device: torch.device) -> dict:
    """On all the validation data, as the sample is small. The MNIST scripts share it out."""
    images, labels = load_tensors("t10k", device)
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
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")
