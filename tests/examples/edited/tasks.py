"""Edits that turn a copy of an MNIST script to another task. None touches hvd_utils."""

from tests.examples.edited.edits import Edited

# Two numbers to predict, each a linear function of three inputs.
TABLE = """
def load_mnist(folder):
    inputs = np.random.default_rng(0).normal(size=(250, 3)).astype("float32")
    targets = inputs @ np.float32([[1, 0], [2, -1], [0, 3]])
    return [Split(inputs[:193], targets[:193]), Split(inputs[193:], targets[193:])]
"""
ERRORS = """errors = outputs - targets
sums.add(val_loss=(errors**2).sum() / 2, val_mae=errors.abs().sum() / 2, val_samples=len(targets))
"""
NAMED_ARRAYS = """return [
    {"image": (split.images - mean) / deviation, "label": split.labels}
    for split in (training, validation)
]"""
UNPACK = 'batch = to_device(batch, device)\ninputs, targets = batch["image"], batch["label"]'
# Each makes a copy of the model before the broadcast, and a function that moves it halfway there.
EMAS = {
    "pytorch": """import copy
ema = copy.deepcopy(model)
def follow():
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            ema.state_dict()[name].lerp_(tensor, 0.5)
""",
    "keras": """ema = keras.models.clone_model(model)
def follow(*_):
    for average, weight in zip(ema.weights, model.weights):
        average.assign((average + weight) / 2)
state["callbacks"].append(keras.callbacks.LambdaCallback(on_train_batch_end=follow))
""",
    "gluon": """weights = model.collect_params(".*weight")
ema = {name: weight.data().copy() for name, weight in weights.items()}
def follow():
    for name, weight in weights.items():
        ema[name][:] = (ema[name] + weight.data()) / 2
""",
    "module": """ema = {name: weight.copy() for name, weight in model.get_params()[0].items()}
def follow(*_):
    for name, weight in model.get_params()[0].items():
        ema[name][:] = (ema[name] + weight) / 2
""",
}


def regression(path):
    copy = Edited(path).functions(TABLE).within("build_model", r"\b10\b", "2")
    if copy.api == "keras":
        copy.within("build_model", r"\(28, 28\)", "(3,)")
        copy.replace("main: loss = ", "loss = keras.losses.MeanSquaredError()")
        return copy.within("main", r'\["accuracy"\]', '["mae"]')
    if copy.api == "module":
        copy.within("build_model", "SoftmaxOutput", "LinearRegressionOutput")
        copy.within("train", "CrossEntropy", "MSE")
        return copy.replace("evaluate: sums.add", f"outputs = probabilities\n{ERRORS}")
    if copy.api == "gluon":
        copy.within("train", "SoftmaxCrossEntropyLoss", "L2Loss")
    else:
        copy.within("build_model", r"Linear\(784", "Linear(3")
        copy.within("train", "cross_entropy", "nn.MSELoss()")
    return copy.replace("evaluate: sums.add", f"outputs = logits\n{ERRORS}")


def dictionary(path):
    copy = Edited(path).replace("load_mnist: return", NAMED_ARRAYS)
    if copy.api == "keras":
        batch = 'batch = take(split, indices)\nreturn {"image": batch["image"]}, batch["label"]'
        copy.replace("get_batch: return", batch)
        inputs = 'inputs = {"image": keras.Input((28, 28), name="image")}'
        flat = 'flat = keras.layers.Flatten()(inputs["image"])'
        model = "return keras.Model(inputs, keras.layers.Dense(10)(flat))"
        return copy.replace("build_model: return", f"{inputs}\n{flat}\n{model}")
    if copy.api == "module":
        copy.within("Loader", r"split\.images", 'split["image"]')
        copy.within("Loader", r"split\.labels", 'split["label"]')
        return copy.within("Loader", r"in self\.split\]", "in self.split.values()]")
    if copy.api == "gluon":
        copy.replace(
            "main: to_device", 'inputs = to_device(stack([train_set[0]]), device)["image"]'
        )
    return copy.replace("train: to_device", UNPACK).replace("evaluate: to_device", UNPACK)


def ema(path):
    copy = Edited(path, noisy=True)
    copy.after("main: state = ", f'{EMAS[copy.api]}state["ema"] = ema\nmain.follow = follow')
    if copy.api == "keras":
        return copy
    if copy.api == "module":
        return copy.within("train", r"\[run\.after_batch\]", "[main.follow, run.after_batch]")
    return copy.before("train: run.add", "main.follow()")
