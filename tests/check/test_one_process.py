"""Mistakes that all ranks share, which only the comparison with one process can show."""

import pytest

from tests.check.running import KERAS_2, SCRIPTS, check, edited, edited_minimal
from tests.conftest import set_up
from tests.support.jobs import MINIMAL

NAME = "differs-from-one-process"
PADDED, PLAIN, PORTED = (SCRIPTS / f"{name}.py" for name in ("padded", "plain", "ported"))
SUM = ("model.named_parameters())", "model.named_parameters(), op=hvd.Sum)")
STEP = "        optimizer.step()\n        optimizer.zero_grad()\n"
more, full = pytest.mark.more, pytest.mark.full


def accumulating(passes):
    return [
        (
            "model.named_parameters())",
            f"model.named_parameters(), backward_passes_per_step={passes})",
        ),
        ("for ids in loader:", "for number, ids in enumerate(loader, 1):"),
        ('total / hvd.allreduce(tokens, name="tokens")', f"total / len(ids) / ({passes})"),
        (STEP, f"        if number % ({passes}):\n            continue\n{STEP}"),
    ]


@pytest.mark.parametrize(
    "edits",
    [
        pytest.param(
            [("nn.Identity()", "nn.BatchNorm1d(16)"), ("number % 29", "29")], id="BatchNorm"
        ),
        pytest.param([], id="weighted by all tokens", marks=more),
        pytest.param([SUM, (" * hvd.size()", "")], id="a sum, and the same rate", marks=more),
        pytest.param(accumulating("2"), id="accumulation", marks=full),
        pytest.param(accumulating("4 // hvd.size()"), id="a constant global batch", marks=full),
    ],
)
def test_a_sound_script_equals_one_process(pytorch, tmp_path, edits):
    assert NAME in check(edited(PADDED, tmp_path, *edits)).gives({}).names("checked")


@pytest.mark.parametrize(
    ("edit", "level", "words"),
    [
        (('hvd.allreduce(tokens, name="tokens")', "tokens"), "warning", "its own tokens"),
        pytest.param(("total /", "total / hvd.size() /"), "error", "0.5 times", marks=more),
        pytest.param(SUM, "error", "2 times", marks=more),
    ],
    ids=["each rank's mean", "divided twice", "a sum, and a scaled rate"],
)
def test_a_shared_mistake_is_found_with_its_cause(pytorch, tmp_path, edit, level, words):
    assert words in check(edited(PADDED, tmp_path, edit)).gives({NAME: level}).cause(NAME)


@full
def test_clipping_does_not_hide_a_factor(pytorch, tmp_path):
    clipping = (
        "optimizer.step()",
        "optimizer.synchronize()\n"
        "        nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n"
        "        with optimizer.skip_synchronize():\n"
        "            optimizer.step()",
    )
    report = check(edited(PORTED, tmp_path, SUM, clipping)).gives({NAME: "error"})
    assert "2 times" in report.cause(NAME)


@full
def test_noise_from_numpy_is_no_difference(pytorch, tmp_path):
    noise = "model(inputs) + torch.tensor(numpy.random.normal(size=(len(inputs), 3)))"
    path = edited(PORTED, tmp_path, ("# before", "import numpy"), ("model(inputs)", noise))
    assert "in turn" in check(path).gives({}).evidence(NAME)


@full
def test_a_factor_in_one_tensor_names_it(pytorch, tmp_path):
    scaling = ("# before", "model[3].bias.register_hook(lambda gradient: gradient / hvd.size())")
    report = check(edited(PORTED, tmp_path, scaling), "-np", 3).gives({NAME: "error"})
    assert "1 tensor(s) (3.bias) is 0.333 times" in report.cause(NAME)


@full
def test_two_checks_find_the_same_gap(pytorch, tmp_path):
    path = edited(PADDED, tmp_path, ('hvd.allreduce(tokens, name="tokens")', "tokens"))
    assert check(path).gives({NAME: "warning"}) == check(path)


@full
@pytest.mark.parametrize(
    ("keras", "edit", "words"),
    [
        ({}, ("Tape(tape)", "Tape(tape, op=hvd.Sum)"), "2 times"),
        (KERAS_2, ("logits))", "logits)) / hvd.size()"), "0.5 times"),
    ],
    ids=["keras 3", "keras 2"],
)
def test_a_factor_under_adam_is_a_warning(tmp_path, keras, edit, words):
    set_up("tensorflow")
    report = check(edited(SCRIPTS / "tape.py", tmp_path, edit), cwd=tmp_path, env=keras)
    assert words in report.gives({NAME: "warning"}).cause(NAME)


@more
@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("keras_minimal", ("Optimizer(sgd)", "Optimizer(sgd, op=hvd.Sum)"), "2 times"),
        ("gluon_minimal", ("trainer.step(", "trainer.step(hvd.size() * "), "0.5 times"),
    ],
    ids=["fit", "gluon"],
)
def test_the_other_loaders_are_replayed_too(tmp_path, name, edit, words):
    set_up(MINIMAL[name].framework)
    path = edited_minimal(name, tmp_path, edit)
    report = check(path, "--no-cuda", "--steps", 20, cwd=tmp_path)
    assert words in report.gives({NAME: "error"}).cause(NAME)


@pytest.mark.ci_only_with("gluon_mnist")
def test_a_template_equals_one_process(script, tmp_path):
    report = check(script.path, "--no-cuda", "--steps", 10, cwd=tmp_path).gives({})
    is_replayed = not script.path.stem.startswith("module")
    assert NAME in report.names("checked" if is_replayed else "not_checked")


@full
def test_gluons_dropout_and_batch_norm_are_taken_out(mxnet, tmp_path):
    layers = "model.add(gluon.nn.BatchNorm(), gluon.nn.Dropout(0.3))\nmodel.hybridize()\n"
    path = edited_minimal(
        "gluon_minimal", tmp_path, ("model.initialize(", f"{layers}model.initialize(")
    )
    assert NAME in check(path, "--no-cuda", "--steps", 10, cwd=tmp_path).gives({}).names("checked")


@pytest.mark.parametrize(
    ("port", "original"),
    [(PORTED, PLAIN), pytest.param(SCRIPTS / "on_gpus.py", PORTED, marks=full)],
    ids=["a port and its original", "DDP and Horovod"],
)
def test_another_script_can_be_the_one_process(pytorch, port, original):
    report = check(port, "--against", original).gives({})
    assert f"{original.name} on one process has the same gradients" in report.evidence(NAME)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        pytest.param(
            ("labels).back", "labels, label_smoothing=0.1).back"), "different things", marks=more
        ),
        pytest.param(("(16, 3)", "(16, 4)"), "different shapes", marks=more),
        pytest.param(("optim.SGD", "optim.Adam"), "uses Adam, and plain.py SGD", marks=full),
    ],
    ids=["loss", "model", "optimizer"],
)
def test_a_port_that_has_changed_the_training_is_an_error(pytorch, tmp_path, edit, words):
    report = check(edited(PORTED, tmp_path, edit), "--against", PLAIN)
    assert words in report.gives({NAME: "error"}).cause(NAME)


@full
def test_a_port_with_other_settings_gets_a_warning(pytorch, tmp_path):
    path = edited(PORTED, tmp_path, ("0.05 * hvd.size()", "0.5, momentum=0.5"))
    cause = check(path, "--against", PLAIN).gives({NAME: "warning"}).cause(NAME)
    assert "momentum is 0.5 here and 0 there" in cause and "0.5 here and 0.05 there" in cause


@full
def test_an_original_that_crashes_is_no_pass(pytorch, tmp_path):
    broken = edited(PLAIN, tmp_path, ("lr=0.05", "lr=1 / 0"))
    report = check(PORTED, "--against", broken).gives({"failed": "error"}, status=2)
    assert "ZeroDivisionError" in report.cause("failed")
