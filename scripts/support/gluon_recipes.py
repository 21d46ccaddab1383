"""For Gluon's recipe."""

MODEL = "model.params"


def start(no_cuda: bool) -> mx.Context:
    """Initialise Horovod, and pin the device."""
    hvd.init()
    mx.random.seed(hvd.rank())  # ranks start different, until the broadcast
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    return mx.cpu() if gpu is None else mx.gpu(gpu)


def build_model() -> Block:
    model = nn.HybridSequential()
    model.add(nn.Dense(128, activation="relu", in_units=784))
    model.add(nn.Dense(10, in_units=128))
    model.hybridize()
    return model


def score(model: Block, device: mx.Context) -> dict:
    """Evaluate on the whole validation set, which is small. The MNIST scripts shard it."""
    images, labels = [mx.nd.array(array, device) for array in load_digits("t10k")]
    logits = model(images)
    loss = SoftmaxCrossEntropyLoss()(logits, labels).mean().asscalar()
    correct = (logits.argmax(1) == labels).sum().asscalar()
    return {"val_loss": float(loss), "val_accuracy": int(correct) / len(labels)}


def save_model(model: Block, path: Path) -> None:
    check_no_nan(weight.data().asnumpy() for weight in model.collect_params().values())
    write_safely(path, partial(write_mxnet, model.save_parameters))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    finally:
        mx.nd.waitall()  # MXNet is asynchronous: without this wait, a late error exits with 0
