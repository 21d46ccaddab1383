"""What users do to a copy of a paired script. The models are tiny, so that a run takes no time."""

import re

from benchmarks.edits import Copy
from tests.support.sources import definitions, with_functions

# BatchNorm comes first, so that its running mean depends on the data alone.
MODELS = {
    "pytorch": """
def build_model(*words):
    layers = [nn.BatchNorm1d(INPUTS), nn.Dropout(0.5)] if NOISY else []
    model = nn.Sequential(nn.Flatten(), *layers, nn.Linear(INPUTS, OUTPUTS))
    model.register_buffer("mask", torch.rand(50) > 0.5)
    return model
""",
    "keras": """
def build_model(*words):
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)] if NOISY else []
    start = [keras.Input(SHAPE), keras.layers.Rescaling(1 / 255 if words else 1)]
    return keras.Sequential([*start, keras.layers.Flatten(), *layers, keras.layers.Dense(OUTPUTS)])
""",
    "gluon": """
def build_model(*words):
    nn = mx.gluon.nn
    model = nn.HybridSequential(prefix="")
    model.add(nn.Flatten())
    if NOISY:
        model.add(nn.BatchNorm(prefix="norm_"), nn.Dropout(0.5))
    model.add(nn.Dense(OUTPUTS, prefix="dense_"))
    return model
""",
    "module": """
def build_model():
    net = mx.sym.Variable("data").flatten()
    if NOISY:
        net = mx.sym.Dropout(mx.sym.BatchNorm(net, name="norm"), p=0.5)
    net = mx.sym.FullyConnected(net, num_hidden=OUTPUTS, name="dense")
    return mx.sym.SoftmaxOutput(net, name="softmax")
""",
}
SIZES = {
    "mnist": {"SHAPE": (28, 28), "INPUTS": 784, "OUTPUTS": 10},
    "imagenet": {"SHAPE": (8, 8, 3), "INPUTS": 192, "OUTPUTS": 1000},
}
# A demand that no epoch meets, so the rate is halved after every second epoch but the first.
PLATEAU = {
    "pytorch": "ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.99)",
    "keras": "ReduceLROnPlateau(factor=0.5, patience=2, min_delta=100)",
}
# Halves the rate with each epoch of STEPS steps.
HALVING = {
    "pytorch": "LambdaLR(optimizer, lambda epoch: np.float64(0.5) ** epoch)",
    "keras": "LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch else rate)",
}
STEPS = 4
STEP = {"mnist": "train: optimizer.step", "imagenet": "train: scaler.step"}  # in PyTorch
ADAM = {"pytorch": "torch.optim.AdamW", "keras": "AdamW"}
ADAM["gluon"] = ADAM["module"] = "mx.optimizer.Adam"  # MXNet has no AdamW
# Its state has the shapes of SGD's.
ADAGRAD = {"pytorch": "torch.optim.Adagrad", "keras": "Adagrad"}
ADAGRAD["gluon"] = ADAGRAD["module"] = "mx.optimizer.AdaGrad"


class Edited(Copy):
    def __init__(self, path, noisy=False):
        """With a linear model, behind BatchNorm and dropout if it is to be noisy."""
        super().__init__(path)
        self.api, self.kind = path.stem.split("_")
        builds_with_gluon = path.stem == "module_imagenet"
        code = MODELS["gluon" if builds_with_gluon else self.api]
        for name, value in {"NOISY": noisy, **SIZES[self.kind]}.items():
            code = code.replace(name, repr(value))
        self.functions(code)

    def functions(self, code):
        self.text = with_functions(self.text, code)
        return self

    def within(self, function, pattern, replacement):
        code, count = re.subn(pattern, replacement, definitions(self.text)[function])
        assert count == 1, f"{pattern} is {count} times in {function}"
        return self.functions(code)

    def scheduler(self, call):
        code = f"return torch.optim.lr_scheduler.{call}"
        return self.within("build_scheduler", "return None", code)

    def callbacks(self, *calls):
        return self.within("build_callbacks", r"return \[\]", f"return [{', '.join(calls)}]")

    def optimizer_option(self, option):
        return self.within("build_optimizer", r"momentum=args.momentum", rf"\g<0>, {option}")

    def optimizer(self, names):
        self.within("build_optimizer", r"SGD\(", f"{names[self.api]}(")
        return self.within("build_optimizer", r",\s*momentum=args.momentum", "")

    def plateau(self):
        if self.api == "pytorch":
            return self.scheduler(PLATEAU["pytorch"])
        if self.api == "keras":
            return self.callbacks(f"keras.callbacks.{PLATEAU['keras']}")
        owner = "trainer" if self.api == "gluon" else "optimizer"
        halve = f"{owner}.set_learning_rate({owner}.learning_rate / 2)"
        return self.before("main: run.end_epoch", f"if epoch in (2, 4):\n    {halve}")

    def halving(self):
        if self.api == "pytorch":
            return self.scheduler(HALVING["pytorch"])
        if self.api == "keras":
            return self.callbacks(f"keras.callbacks.{HALVING['keras']}")
        return self.optimizer_option(f"lr_scheduler=mx.lr_scheduler.FactorScheduler({STEPS}, 0.5)")

    def clipping(self, limit):
        """Of the norm, or in Module, which has no place for that, of each number."""
        if self.api == "pytorch":
            return self.before(
                STEP[self.kind], f"nn.utils.clip_grad_norm_(model.parameters(), {limit})"
            )
        if self.api == "gluon":
            self.before("train: trainer.update", "from hvd_utils.mxnet.gluon import clip_norm")
            clip = f"clip_norm(trainer, run.args.batch_size, {limit})"
            return self.before("train: trainer.update", clip)
        option = "global_clipnorm" if self.api == "keras" else "clip_gradient"
        return self.optimizer_option(f"{option}={limit}")

    def frozen_bias(self):
        """By a rate of its own, which is zero."""
        if self.api == "pytorch":
            groups = '[{"params": [model[-1].weight]}, {"params": [model[-1].bias], "lr": 0.0}]'
            return self.within("build_optimizer", r"model.parameters\(\)", groups)
        if self.api == "gluon":
            return self.before("main: build_optimizer", "model[-1].bias.lr_mult = 0")
        bias = 'bias=mx.sym.Variable("dense_bias", lr_mult=0), name="dense"'
        return self.within("build_model", 'name="dense"', bias)

    def data(self, change):
        """The change is a line of code, just before load_mnist returns."""
        return self.before("load_mnist: return", change)
