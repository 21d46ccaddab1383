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
    if "format" not in read_model(args.weights):  # a checkpoint has the scaling it was trained with
        complete_input_scaling(model)


def normalization_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in model.layers if isinstance(layer, keras.layers.Normalization)]


def complete_input_scaling(model: keras.Model) -> None:
    """The published EfficientNets store ImageNet's deviation in place of its variance.

    Keras makes up for that with an extra layer, but only when it downloads the weights itself.
    """
    for layer in normalization_layers(model):
        if layer.weights and np.allclose(layer.adapt_variance.numpy(), DEVIATION):
            layer.adapt_variance.assign(np.square(DEVIATION))


def refresh_input_scaling(model: keras.Model) -> None:
    """Horovod: Normalization computes with a copy of its weights, which no broadcast sets."""
    for layer in normalization_layers(model):
        layer.finalize_state()
