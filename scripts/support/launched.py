"""What the recipes for Ray and Spark share: everything except the launcher."""


def train(data: dict[str, Split], args: Namespace, report: Callable[[dict], None]) -> dict:
    """An ordinary Horovod job. It uses no files, because a worker may not see your disk.

    `report` sends an epoch's metrics to the driver at once, so that they outlive a failure.
    """
    device = start(args.no_cuda)
    training = [torch.tensor(array) for array in data["train"]]
    images, labels = (torch.tensor(array, device=device) for array in data["t10k"])
    model = build_model().to(device)
    optimizer = SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())  # mark: averaging
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    history = []
    for epoch in range(args.epochs):
        train_loss = train_on_shard(model, optimizer, training, args.batch_size, epoch)
        metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
        history.append(metrics | score_on(model, images, labels))
        if not all(map(math.isfinite, history[-1].values())):
            sys.exit(f"The loss is not finite in epoch {epoch + 1}. Lower --lr.")
        if hvd.rank() == 0:
            report(history[-1])
    check_replicas(weights_of(model))
    # The driver collects every rank's result and may have no GPU, so only rank 0 returns the
    # weights, on the CPU.
    return {"history": history, "weights": model.cpu().state_dict()} if hvd.rank() == 0 else {}


def train_in_a_worker(data: dict[str, Split], args: Namespace, report: Callable) -> dict:
    """Return the message of a sys.exit as an error, or the launcher would report a crash."""
    try:
        return train(data, args, report)
    except SystemExit as stop:
        return {"error": str(stop)}


def save_result(folder: Path, result: dict) -> None:
    if "error" in result:
        sys.exit(result["error"])
    write_safely(folder / "model.pt", partial(write_torch, result["weights"]))
    for metrics in result["history"]:  # in case the last reports have not arrived
        append_metrics(folder, metrics)
    print(f"Saved in {folder}: {in_words(result['history'][-1])}")


def train_under_horovodrun(data: dict[str, Split], args: Namespace) -> None:
    hvd.init()
    folder = open_folder(args.output_dir)
    result = train(data, args, partial(log_epoch, folder))
    if hvd.rank() == 0:
        save_result(folder, result)
