"""Edits that turn a copy of an MNIST script to another task. None touches hvd_utils."""

from tests.examples.edited.edits import Edited

# Two numbers to predict, each a linear function of three inputs.
TABLE = """
def load_mnist(folder):
    inputs = np.random.default_rng(0).normal(size=(250, 3)).astype("float32")
    targets = inputs @ np.float32([[1, 0], [2, -1], [0, 3]])
    return [Split(inputs[:193], targets[:193]), Split(inputs[193:], targets[193:])]
"""
NAMED_ARRAYS = """return [
    {"image": (split.images - mean) / deviation, "label": split.labels}
    for split in (training, validation)
]"""


def regression(path):
    copy = Edited(path).functions(TABLE)
    return {"pytorch": pytorch_regression}[copy.api](copy)


def dictionary(path):
    copy = Edited(path).replace("load_mnist: return", NAMED_ARRAYS)
    return {"pytorch": pytorch_dictionary}[copy.api](copy)


def ema(path):
    """It follows the model halfway at each step."""
    copy = Edited(path, noisy=True)
    return {"pytorch": pytorch_ema}[copy.api](copy)


def pytorch_regression(copy):
    copy.functions("def build_model():\n    return nn.Linear(3, 2)")
    copy.replace_call("train: cross_entropy", "cross_entropy", "({0} - {1}).square().mean()")
    sums = """errors = logits - targets
sums.add(val_loss=errors.square().mean(1).sum(), mae=errors.abs().mean(1).sum(), rows=len(targets))"""
    copy.replace("evaluate: sums.add", sums)
    return copy.replace("evaluate: return", 'return sums.divided_by("rows")')


def pytorch_dictionary(copy):
    unpack = 'batch = to_device(batch, device)\ninputs, targets = batch["image"], batch["label"]'
    return copy.replace("train: to_device", unpack).replace("evaluate: to_device", unpack)


def pytorch_ema(copy):
    follow = """def follow(*_):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            ema.state_dict()[name].lerp_(tensor, 0.5)
"""
    make = f"import copy\nema = copy.deepcopy(model)\n{follow}"
    copy.after("main: state = ", f'{make}state["ema"] = ema\nmain.follow = follow')
    return copy.after("train: schedule.step", "main.follow()")
