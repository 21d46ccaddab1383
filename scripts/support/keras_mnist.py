"""For Keras's MNIST script."""


def count_classes(model: keras.Model, data: Data) -> int:
    """Count the model's outputs. This call also builds a model that has no Input layer."""
    (images, _), _ = data
    return model(images[:1]).shape[-1]


def save_checkpoint(folder: Path, model: keras.Model, run: dict) -> None:
    write_safely(folder / CHECKPOINT, partial(write_keras, model, run), checksum=True)
