"""For the ImageNet scripts of Gluon and Module."""

GROUPS = 4  # allreduces per step, so that communication overlaps the backward pass


def build_model(name: str, classes: int) -> Block:
    if re.fullmatch(r"resnet\d+", name):
        name += "_v1b"  # the variant that the paper uses
    known = sorted(gluoncv.model_zoo.get_model_list())
    if name not in known:
        sys.exit(f"There is no --model {name}. Choose a classifier from: {', '.join(known)}.")
    options = {}
    if re.match("(se_)?resnet|resnest", name):
        options["last_gamma"] = True  # each block's last gamma starts at zero
    model = gluoncv.model_zoo.get_model(name, classes=classes, **options)
    weights = list(model.collect_params(".*weight").values())
    weights[-1].init = mx.init.Normal(0.01)  # the head
    return model


def normalise(images: np.ndarray, device: mx.Context) -> NDArray:
    """Normalise on the device. As uint8, the images are a quarter of the size to copy there."""
    pixels = mx.nd.array(images, device, dtype="uint8")
    return mx.nd.image.normalize(mx.nd.image.to_tensor(pixels), MEAN, DEVIATION)


def save_checkpoint(folder: Path, state: dict[str, NDArray], run: dict) -> None:
    write_checkpoint(folder, state, run)


def load_weights(net: Block, weights: dict[str, NDArray], classes: int, args: Namespace) -> None:
    # save_parameters names a weight by its position in the network, and export by its own name.
    own_names = {place: weight.name for place, weight in net._collect_params_with_prefix().items()}
    saved = {}
    for name, array in read_model(args.weights)["model"].items():
        if ":" not in name:  # names with a colon are optimizer state
            saved[own_names.get(name, name)] = array
    for name in fitting(shapes(weights), shapes(saved), classes, args):
        saved[name].copyto(weights[name])
