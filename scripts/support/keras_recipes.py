"""What Keras's recipes share."""


def start(no_cuda: bool) -> None:
    """Init, share the host's cores, and pin the device."""
    hvd.init()
    check_size()
    threads = thread_count(hvd.local_size())
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    pin_device(no_cuda)
    keras.utils.set_random_seed(hvd.rank())  # so that it takes the broadcast to make ranks equal


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((784,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def score(model: keras.Model) -> dict:
    """On all the validation data, as the sample is small. The MNIST scripts share it out."""
    images, labels = load_digits("t10k")
    logits = model(images).numpy()
    accuracy = (logits.argmax(1) == labels).mean()
    return {"val_loss": float(model.loss(labels, logits)), "val_accuracy": float(accuracy)}


def save_model(model: keras.Model, path: Path) -> None:
    weights = WeightsInMemory(model)
    write_safely(path, lambda draft: draft.write_bytes(weights.getbuffer()))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
