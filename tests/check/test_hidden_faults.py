"""Faults that leave the trained weights equal, and sound scripts that look like faults."""

import textwrap

import pytest

from tests.check.running import SCRIPTS, check, edited
from tests.conftest import set_up

PORTED = SCRIPTS / "ported.py"
LOSS = "nn.functional.cross_entropy(model(inputs), labels)"
COPY = "import copy\nteacher = copy.deepcopy(model).requires_grad_(False)"
EMA = (
    "# between",
    "for mean, weight in zip(teacher.parameters(), model.parameters()):\n"
    "            mean.lerp_(weight.data, 0.01)",
)
DISTILLING = (LOSS, "(model(inputs) - teacher.eval()(inputs) - 1).square().mean()")
MIXUP = (
    "optimizer.zero_grad()",
    "optimizer.zero_grad()\n        inputs = inputs.lerp(inputs.flip(0), torch.rand(()))",
)
VALIDATION = (
    "held_out = torch.randn(64, 6, generator=torch.Generator().manual_seed(1))\n"
    "    with torch.no_grad():\n"
    "        score = model(held_out[hvd.rank() :: hvd.size()]).mean()\n"
    "    print({})"
)
full = pytest.mark.full


def run(folder, *edits, script=PORTED):
    return check(edited(script, folder, *edits), cwd=folder)


def test_a_local_inner_loop_is_no_error(pytorch, tmp_path):
    assert "inner-loop" in run(tmp_path, script=SCRIPTS / "reptile.py").gives({}).names(
        "not_checked"
    )


@full
def test_nor_is_one_that_perturbs_each_batch(pytorch, tmp_path):
    attack = (
        "shift = torch.zeros(6, requires_grad=True)\n"
        "        attacker = torch.optim.Adam([shift])\n"
        "        for _ in range(2):\n"
        "            (shift.grad,) = torch.autograd.grad(model(inputs + shift).std(), shift)\n"
        "            attacker.step()\n"
        "        optimizer.zero_grad()"
    )
    report = run(tmp_path, ("optimizer.zero_grad()", attack)).gives({})
    assert "inner-loop" in report.names("not_checked") and "not-averaged" in report.names("checked")


@full
def test_but_its_outer_step_must_be_averaged(pytorch, tmp_path):
    report = run(tmp_path, ("hvd.allreduce(", "("), script=SCRIPTS / "reptile.py")
    report.gives({"not-averaged": "error"})


@pytest.mark.parametrize(
    "uses",
    [[EMA], pytest.param([DISTILLING], marks=full), pytest.param([EMA, DISTILLING], marks=full)],
    ids=["an EMA", "a teacher", "a mean teacher"],
)
@pytest.mark.parametrize(
    ("place", "alarms"),
    [("# early", {"no-broadcast": "error"}), pytest.param("# before", {}, marks=full)],
)
def test_a_copy_must_be_made_after_the_broadcast(pytorch, tmp_path, uses, place, alarms):
    run(tmp_path, (place, COPY), *uses).gives(alarms)


@pytest.mark.parametrize(
    ("words", "alarms"),
    [
        ("words[hvd.rank() :: hvd.size()]", {"preprocessing-differs": "error"}),
        pytest.param("words", {}, marks=full),
    ],
)
def test_a_vocabulary_must_be_fitted_to_all_shards(pytorch, tmp_path, words, alarms):
    code = (
        "words = 'the cat sat on the mat and the dog sat on the cat'.split()\n"
        f"ids = {{word: id_ for id_, word in enumerate(dict.fromkeys({words}))}}"
    )
    run(tmp_path, ("# before", code)).gives(alarms)


@full
@pytest.mark.parametrize(
    "code",
    [
        "itos = sorted(['cat', 'dog', 'emu'], reverse=bool(hvd.rank()))",
        "classes = ['yak', 'zebra'] if hvd.rank() else ['cat', 'dog']",
    ],
    ids=["in another order", "with nothing in common"],
)
def test_so_must_a_list_of_tokens(pytorch, tmp_path, code):
    run(tmp_path, ("# before", code)).gives({"preprocessing-differs": "error"})


@full
@pytest.mark.parametrize(
    ("edit", "alarms"),
    [
        (
            ("# before", "mean = points[hvd.rank() :: 2].mean(0)"),
            {"preprocessing-differs": "warning"},
        ),
        (("optimizer.zero_grad()", "optimizer.zero_grad(); mean = inputs.mean(1)"), {}),
    ],
    ids=["of a shard", "of a batch"],
)
def test_a_mean_in_a_variable_counts_if_it_is_kept(pytorch, tmp_path, edit, alarms):
    run(tmp_path, edit).gives(alarms)


@full
def test_a_keras_layer_must_be_adapted_to_all_shards(tmp_path):
    set_up("tensorflow")
    adapting = (
        "scale = keras.layers.Normalization()\nscale.adapt(points[:, :4])\n"
        "hidden = keras.layers.Dense(16, activation"
    )
    edits = ("hidden = keras.layers.Dense(16, activation", adapting), ("[left, ", "[scale(left), ")
    report = check(edited(SCRIPTS / "fit.py", tmp_path, *edits), "plain", cwd=tmp_path)
    assert report.alarms["preprocessing-differs"] == "warning"


@full
def test_so_must_a_mean_and_a_deviation(pytorch, tmp_path):
    standardising = "rows = (rows - rows.mean(0)) / rows.std(0)\nmodel = "
    report = run(tmp_path, ("model = ", standardising), script=SCRIPTS / "streamed.py")
    report.gives({"preprocessing-differs": "warning"})


@pytest.mark.parametrize(
    ("seed", "alarms"),
    [("0", {"same-data": "warning"}), pytest.param("hvd.rank()", {}, marks=full)],
)
def test_each_rank_must_draw_its_own_noise(pytorch, tmp_path, seed, alarms):
    noisy = ("model(inputs)", "model(inputs) + torch.randn(len(inputs), 3)")
    run(tmp_path, ("# before", f"torch.manual_seed({seed})"), noisy).gives(alarms)


@full
def test_state_other_than_batch_norms_must_not_drift(pytorch, tmp_path):
    centre = ("# early", "model.register_buffer('centre', torch.zeros(6))")
    update = ("# between", "model.centre.lerp_(inputs.mean(0), 0.1)")
    report = run(tmp_path, centre, update).gives({"buffers-drift": "warning"})
    assert "(centre)" in report.cause("buffers-drift")


@pytest.mark.parametrize(
    ("edits", "alarms"),
    [([("[worker.id :: worker.num_workers]", "")], {"same-data": "error"}), ([], {})],
    ids=["repeated", "split"],
)
def test_a_stream_must_be_split_among_the_workers(pytorch, tmp_path, edits, alarms):
    report = run(tmp_path, *edits, script=SCRIPTS / "streamed.py").gives(alarms)
    assert not alarms or "get_worker_info()" in report.fix("same-data")


@pytest.mark.parametrize(
    ("shown", "alarms"),
    [("score", {"partial-validation": "warning"}), ("hvd.allreduce(score)", {})],
)
def test_a_sharded_validation_must_be_combined(pytorch, tmp_path, shown, alarms):
    run(tmp_path, ("# after an epoch", VALIDATION.format(shown))).gives(alarms)


@pytest.mark.parametrize(
    ("rank", "alarms"), [("0", {"same-data": "error"}), pytest.param("hvd.rank()", {}, marks=full)]
)
def test_mixup_does_not_hide_the_shards(pytorch, tmp_path, rank, alarms):
    report = run(tmp_path, MIXUP, ("hvd.size(), hvd.rank()", f"hvd.size(), {rank}")).gives(alarms)
    assert "same-data" not in report.names("not_checked")
    assert alarms or "in turn" in report.evidence("differs-from-one-process")


@full
def test_a_data_set_that_draws_its_own_samples_passes(pytorch, tmp_path):
    drawing = (
        "import numpy\n"
        "class Drawn(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self):\n"
        "        for _ in range(160):\n"
        "            yield torch.randn(6), numpy.random.randint(3)\n"
        "loader = DataLoader(Drawn(), 16)"
    )
    assert "differs-from-one-process" in run(tmp_path, ("# before", drawing)).gives({}).names(
        "checked"
    )


@full
def test_a_teacher_in_each_step_does_not_hide_the_validation(pytorch, tmp_path):
    edits = [
        ("16, sampler", "2, sampler"),
        ("# between", "with torch.no_grad():\n            model(torch.randn(2, 6))"),
        ("# after an epoch", VALIDATION.format("score")),
    ]
    run(tmp_path, *edits).gives({"partial-validation": "warning"})


@full
@pytest.mark.parametrize(
    ("entry", "reading", "sampler", "alarms"),
    [
        (
            "(f'film{n // 50}', n)",
            "entry[1]",
            "DistributedSampler(dataset, hvd.size(), hvd.rank(), False)",
            {},
        ),
        ("(str(n), n)", "torch.randint(200, ())", "None", {}),
        (
            "(n, 'cat' if n % 2 else 'dog')",
            "entry[0]",
            "RandomSampler(dataset)",
            {"same-data": "warning"},
        ),
    ],
    ids=["clips of one file", "the index is ignored", "labels in words"],
)
def test_a_data_sets_entries_identify_only_what_they_can(
    pytorch, tmp_path, entry, reading, sampler, alarms
):
    code = textwrap.dedent(f"""
        from torch.utils.data import RandomSampler
        class Entries(Dataset):
            def __init__(self):
                self.entries = [{entry} for n in range(200)]
            def __len__(self):
                return 200
            def __getitem__(self, index):
                entry = self.entries[index]
                return torch.rand(20) + {reading} / 200
        dataset = Entries()
        loader = DataLoader(dataset, 10, sampler={sampler})
        model = """)
    path = edited(SCRIPTS / "joined.py", tmp_path, ("model = ", code))
    check(path, "--steps", 8).gives(alarms)


def test_a_fix_is_never_a_line_that_the_script_has(pytorch, tmp_path):
    report = run(tmp_path, ("# before", "model[0].reset_parameters()"))
    fix = report.gives({"no-broadcast": "error"}).fix("no-broadcast")
    assert "hvd.broadcast_parameters(" not in fix and "ported.py:17" in fix
