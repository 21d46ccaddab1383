"""For Keras's ImageNet script."""


def save_checkpoint(folder: Path, model: keras.Model, run: dict) -> None:
    write_safely(folder / CHECKPOINT, partial(write_keras, model, run), checksum=True)


def load_weights(model: keras.Model, classes: int, args: Namespace) -> None:
    """Keras does not report skipped weights, so fill the model with NaN and see which remain."""
    fresh = model.get_weights()
    model.set_weights([np.full_like(array, np.nan) for array in fresh])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        model.load_weights(args.weights, skip_mismatch=True)
    filled = [weight for weight in model.weights if not np.isnan(weight.numpy()).any()]
    ours = {weight.path: weight.shape for weight in model.weights}
    theirs = {weight.path: weight.shape for weight in filled}
    loaded = fitting(ours, theirs, classes, args)
    for weight, array in zip(model.weights, fresh):
        if weight.path not in loaded:
            weight.assign(array)
