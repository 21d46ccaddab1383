import numpy as np
import pytest

from tests.examples.imagenet.conftest import train_and_keep
from tests.examples.imagenet.test_training import assert_resume_is_exact
from tests.support import photos
from tests.support.jobs import IMAGENET, train, wrapped
from tests.support.weights import weights

STEPS = 12
FIRST_SCALE = {"keras_imagenet": 2**15, "gluon_imagenet": 2**16}
# On rank 1 alone, one gradient overflows in every step.
OVERFLOW = {
    "keras_imagenet": """
def add_batch(self, *more, real=script.Classifier.add_batch):
    *sums, last = real(self, *more)
    return [*sums, last + [0, float("inf")][script.hvd.rank()]]
script.Classifier.add_batch = add_batch
""",
    # MXNet has no half precision on the CPU, so this runs its loss scaling alone.
    "gluon_imagenet": """
def load_data(args, real=script.load_data):
    script.amp.init(target_precision_ops=[])
    args.use_mixed_precision = True
    return real(args)
script.load_data = load_data
def train(model, trainer, *more, real=script.train):
    def allreduce_grads(real=trainer.allreduce_grads):
        trainer._params[0].grad()[:] += [0, float("inf")][script.hvd.rank()]
        real()
    trainer.allreduce_grads = allreduce_grads
    return real(model, trainer, *more)
script.train = train
""",
}

IN_FLOAT16 = 'script.devices.choose_half_precision = lambda capability: "float16"'
IN_BFLOAT16 = IN_FLOAT16.replace("float16", "bfloat16")
PYTORCH_OVERFLOWS_AT_FIRST = f"""
{IN_FLOAT16}
def train(model, *more, real=script.train):
    errors = [[0, float("inf")][script.hvd.rank()]] * {STEPS}
    next(model.parameters()).register_hook(lambda g: g + (errors.pop() if errors else 0))
    return real(model, *more)
script.train = train
"""


def among(*apis):
    names = [name for name in IMAGENET if name.startswith(apis)]
    return pytest.mark.parametrize("script", names, indirect=True)


@among("pytorch")
def test_all_ranks_skip_the_steps_in_which_one_overflows_and_take_the_others(script, tmp_path):
    flags = [*photos.small(script), "--synthetic", "--epochs", 1, "--steps-per-epoch", STEPS + 2]
    flags += ["--batch-size", 4, "--use-mixed-precision", "--framework", "pytorch", "--lr", 1e-3]
    program = wrapped(script, tmp_path, PYTORCH_OVERFLOWS_AT_FIRST)
    run = train(program, tmp_path / "run", *flags).ok()
    assert run.lines(0)[-1] == "All ranks ended with the same weights."
    assert "Warning" not in run.output
    arrays = weights(script, run.folder)
    assert arrays["loss_scale"] == 2**16 / 2**STEPS
    assert all(np.isfinite(array).all() for array in arrays.values())
    assert arrays["classifier.3.bias"].any(), "it starts at zero"


@pytest.mark.full
@among("keras", "gluon")
def test_when_one_rank_overflows_all_skip_the_step(script, tmp_path):
    name = script.path.stem
    flags = [*photos.small(script), "--synthetic", "--epochs", 1, "--steps-per-epoch", STEPS]
    flags += ["--batch-size", 4, "--framework", script.framework]
    flags += ["--use-mixed-precision"] * (name != "gluon_imagenet")
    run = train(wrapped(script, tmp_path, OVERFLOW[name]), tmp_path / "run", *flags).ok()
    assert run.lines(0)[-1] == "All ranks ended with the same weights."
    arrays = weights(script, run.folder)
    assert arrays["loss_scale"] == FIRST_SCALE[name] / 2**STEPS
    assert all(np.isfinite(array).all() for array in arrays.values())


@pytest.mark.full
@among("pytorch", "keras")
def test_it_trains_as_in_single_precision_and_resumes_with_its_scale(script, digits, tmp_path):
    flags = [*photos.small(script, digits), "--use-mixed-precision", "--lr", 0.003]
    half = train_and_keep(script, tmp_path, flags, epochs=3)
    assert_resume_is_exact(script, half, ranks=2)
    flags = [flag for flag in half.flags if flag != "--use-mixed-precision"]
    single = train(script.path, tmp_path / "single", *flags).ok()
    ours, theirs = (run.metrics[-1]["train_loss"] for run in (half, single))
    assert ours != theirs and ours == pytest.approx(theirs, rel=0.1)
    assert ours < half.metrics[0]["train_loss"]


@pytest.mark.full
@among("pytorch", "keras")
def test_a_run_goes_on_in_the_other_half_precision(script, digits, tmp_path):
    """As it does when it moves to another kind of GPU."""
    flags = [*photos.small(script, digits), "--use-mixed-precision", "--steps-per-epoch", 2]
    flags += ["--framework", script.framework, "--resume"]
    for epochs, choice in enumerate([IN_FLOAT16, IN_BFLOAT16, IN_FLOAT16], start=1):
        program = wrapped(script, tmp_path, choice)
        run = train(program, tmp_path / "run", *flags, "--epochs", epochs).ok()
        assert [line["step"] for line in run.metrics] == [2, 4, 6][:epochs]


@pytest.mark.full
@among("gluon", "module")
def test_mxnet_refuses_it_on_the_cpu(script, tmp_path):
    run = train(script.path, tmp_path, "--synthetic", "--use-mixed-precision")
    run.fails_with("--use-mixed-precision")
