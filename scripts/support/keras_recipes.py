"""What Keras's recipes share."""

MODEL = "model.weights.h5"


def start(no_cuda: bool, guard: Callable[[int | None], None] = check_launch) -> None:
    """Initialise Horovod, divide the host's cores among its ranks, and pin the device."""
    hvd.init()
    threads = thread_count(hvd.local_size())
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    gpu = pin_device(no_cuda)
    with tf.device("CPU"):  # on a shared GPU, NCCL would fail before the check could explain
        guard(gpu)  # exits if the ranks are not connected, or share a GPU
    keras.utils.set_random_seed(hvd.rank())  # ranks start different, until the broadcast


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((784,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def score(model: keras.Model) -> dict:
    """Evaluate on the whole validation set, which is small. The MNIST scripts shard it."""
    images, labels = load_digits("t10k")
    logits = model(images).numpy()
    accuracy = (logits.argmax(1) == labels).mean()
    return {"val_loss": float(model.loss(labels, logits)), "val_accuracy": float(accuracy)}


def save_model(model: keras.Model, path: Path) -> None:
    check_no_nan(weight.numpy() for weight in model.trainable_weights)
    weights = WeightsInMemory(model)
    write_safely(path, lambda draft: draft.write_bytes(weights.getbuffer()))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
