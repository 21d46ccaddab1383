"""Sound scripts in styles unlike ours, and the same with a fault."""

import os

import pytest

from tests.check.running import KERAS_2, SCRIPTS, check, edited, place_of
from tests.conftest import set_up
from tests.support import photos, stock
from tests.support.jobs import ROOT

EPOCH_CHECKS = {"same-data", "no-reshuffle"}
WRAP = "optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())\n"
NATIVE_BATCH_NORM = ("nn.BatchNorm1d", "nn.SyncBatchNorm")
under_both_keras = pytest.mark.parametrize(
    "keras", [{}, pytest.param(KERAS_2, marks=pytest.mark.full)], ids=["keras 3", "keras 2"]
)


@pytest.fixture
def tensorflow():
    set_up("tensorflow")


def run(name, folder, *edits, words=(), env=None):
    return check(edited(SCRIPTS / name, folder, *edits), *words, cwd=folder, env=env)


def test_tokens_on_three_ranks_pass(pytorch, tmp_path):
    report = run("tokens.py", tmp_path, words=["-np", 3, "--steps", 20]).gives({})
    assert report.names("checked") >= EPOCH_CHECKS
    assert report.names("findings") == {"buffers-drift", "learning-rate-unscaled"}
    assert "(norm.running_mean, norm.running_var)" in report.cause("buffers-drift")
    assert report.content["steps"] == 20 and report.names("not_checked") == {"the-rest"}


@pytest.mark.full
def test_two_checks_of_one_script_give_one_report(pytorch, tmp_path):
    first, second = (run("line.py", tmp_path, (WRAP, ""), words=["--steps", 5]) for _ in range(2))
    assert first.gives({"not-averaged": "error"}) == second


def test_tokens_with_faults_name_the_parameters(pytorch, tmp_path):
    one_left_out = ("weight.grad is not None", 'weight.grad is not None and name != "head.1.bias"')
    only_the_trained = (
        "(model.state_dict(), 0)",
        "([each for each in model.named_parameters() if each[1].requires_grad], 0)",
    )
    report = run("tokens.py", tmp_path, one_left_out, only_the_trained, NATIVE_BATCH_NORM)
    report.gives({"not-averaged": "error", "no-broadcast": "error"})
    assert "1 tensor(s) (head.1.bias)" in report.cause("not-averaged")
    assert "2 tensor(s) (mixer.weight, mixer.bias)" in report.cause("no-broadcast")


@pytest.mark.full
def test_pytorchs_own_batch_norm_is_local_on_a_stock_horovod(pytorch, tmp_path):
    env = {"PYTHONPATH": f"{ROOT}:{stock.lay_out('pytorch', tmp_path)}"}
    run("tokens.py", tmp_path, NATIVE_BATCH_NORM, env=env).gives({"local-batch-norm": "warning"})


@pytest.mark.full
@pytest.mark.skipif(not os.getenv("STOCK_HOROVOD"), reason="STOCK_HOROVOD names no environment")
def test_in_an_environment_that_is_stock_throughout(tmp_path):
    words = ["--use-env", os.environ["STOCK_HOROVOD"], "--mpi"]
    assert run("tokens.py", tmp_path, words=words).gives({}).names("checked") >= EPOCH_CHECKS
    lonely = ("# after", 'hvd.rank() or hvd.allreduce(inputs, name="lonely")')
    report = run("line.py", tmp_path, lonely, (WRAP, ""), words=words)
    assert "lonely" in report.gives({"stall": "error", "not-averaged": "error"}).cause("stall")


def test_a_scheduler_fed_with_a_local_loss(pytorch, tmp_path):
    local = ('hvd.allreduce(loss.detach(), name="loss")', "loss.detach()")
    run("tokens.py", tmp_path, local).gives({"learning-rate-differs": "error"})


@pytest.mark.more
@under_both_keras
def test_a_tape_that_broadcasts_after_the_first_step_passes(tensorflow, keras, tmp_path):
    report = run("tape.py", tmp_path, env=keras).gives({})
    assert report.names("checked") >= EPOCH_CHECKS


@pytest.mark.more
def test_a_tape_that_does_not_average_and_a_checkpoint_from_all(tensorflow, tmp_path):
    plain = ("    tape = hvd.DistributedGradientTape(tape)\n", "")
    # Two saves at the same moment take each other's temporary files, and one may crash.
    in_turns = "for turn in range(2):\n  hvd.allreduce(tf.zeros(1))\n  if hvd.rank() == turn:"
    report = run("tape.py", tmp_path, plain, ("if hvd.rank() == 0:", in_turns))
    report.gives({"not-averaged": "error", "shared-file": "error"})


@pytest.mark.more
def test_unequal_shards_stall_inside_a_graph(tensorflow, tmp_path):
    uneven = ("hvd.rank())\nmodel", "hvd.rank()).take(240 - 20 * hvd.rank())\nmodel")
    fixed = ("Adam(schedule)", "Adam()")
    cause = run("tape.py", tmp_path, uneven, fixed).gives({"stall": "error"}).cause("stall")
    assert "Rank 0, after 33 step(s), waits in" in cause and "Horovod" in cause
    assert place_of(tmp_path / "tape.py", "is_first=epoch") in cause
    assert "Rank 1, after 33 step(s), has reached the end of the script" in cause


@pytest.mark.full
@under_both_keras
@pytest.mark.parametrize("way", ["mixed-precision", "accumulation", "eager", "several-steps"])
def test_fit_has_no_error_in_any_way(tensorflow, keras, way, tmp_path):
    """Keras 3.16 does give arrays the same order in each epoch."""
    report = run("fit.py", tmp_path, words=[way], env=keras)
    report.gives({} if keras == KERAS_2 else {"no-reshuffle": "warning"})
    assert {"same-data", "not-averaged"} <= report.names("checked")


@pytest.mark.full
def test_and_with_a_legacy_optimizer(tensorflow, tmp_path):
    run("fit.py", tmp_path, words=["legacy"], env=KERAS_2).gives({})


COUNT_THE_TUNERS = """
import os
def threads_for(dataset):
    before = len(os.listdir("/proc/self/task"))
    iterator = iter(dataset)
    next(iterator)
    kept.append(iterator)
    return len(os.listdir("/proc/self/task")) - before
kept, numbers, untuned = [], tf.data.Dataset.range(9), tf.data.Options()
untuned.autotune.enabled = False
threads_for(numbers)  # starts TensorFlow's own pools
assert threads_for(numbers) == threads_for(numbers.with_options(untuned))
"""


@pytest.mark.full
def test_no_iterator_has_a_tuning_thread_whose_sleep_would_look_like_a_stall(tensorflow, tmp_path):
    edit = ("hvd.init()\n", f"hvd.init()\n{COUNT_THE_TUNERS}")
    run("fit.py", tmp_path, edit, words=["plain"]).gives({"no-reshuffle": "warning"})


@pytest.mark.full
def test_a_callback_with_a_collective_on_one_rank_stalls(tensorflow, tmp_path):
    line = "callbacks.append(hvd.callbacks.MetricAverageCallback())"
    report = run("fit.py", tmp_path, (line, f"hvd.rank() or {line}"), words=["plain"])
    first, second = report.gives({"stall": "error"}).cause("stall").split(" Rank 1")
    assert "waits in allgather.metrics" in first and "HorovodAllreduce" in second


def test_deferred_gluon_that_draws_with_replacement_passes(mxnet, tmp_path):
    run("deferred.py", tmp_path).gives({})


@pytest.mark.full
def test_augmented_images_are_known_by_their_paths(pytorch, tmp_path):
    photos.write_digits(tmp_path, train=120, val=1)
    report = run("augmented.py", tmp_path, ("sampler.set_epoch(epoch)", "pass"))
    assert "same-data" in report.gives({"no-reshuffle": "warning"}).names("checked")


@pytest.mark.full
@pytest.mark.parametrize(
    ("edits", "alarms"), [([], {}), ([("hvd.size(), hvd.rank()", "1, 0")], {"same-data": "error"})]
)
def test_augmented_images_with_and_without_shards(pytorch, tmp_path, edits, alarms):
    photos.write_digits(tmp_path, train=120, val=1)
    assert "no-reshuffle" in run("augmented.py", tmp_path, *edits).gives(alarms).names("checked")


@pytest.mark.more
@pytest.mark.parametrize(
    ("edits", "alarms"),
    [
        ([], {}),
        ([("[small, large]", "[large, large]")], {}),
        ([("hvd.size(), hvd.rank()", "1, 0")], {"same-data": "error"}),
    ],
    ids=["sharded", "repeated on purpose", "not sharded"],
)
def test_augmented_samples_are_known_inside_a_concat_dataset(pytorch, tmp_path, edits, alarms):
    assert "no-reshuffle" in run("joined.py", tmp_path, *edits).gives(alarms).names("checked")


@pytest.mark.more
def test_a_split_that_differs_by_rank_is_told_to_use_one_seed(pytorch, tmp_path):
    split = (
        "torch.manual_seed(hvd.rank())\n"
        "dataset, _ = torch.utils.data.random_split(dataset, [180, 20])\n"
        "sampler = "
    )
    fix = run("joined.py", tmp_path, ("sampler = ", split)).fix("same-data")
    assert "random_split() needs the same seed" in fix and "sampler = " not in fix


@pytest.mark.more
@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("model.weight.data += inputs[0] / 100", "weights-drift"),
        ("model.weight.data += inputs[0] * (_step == 4)", "no-broadcast"),
        ("model.weight.data *= 0.9", None),
    ],
    ids=["in each step", "once", "alike on all ranks"],
)
def test_a_recurring_change_is_not_blamed_on_the_broadcast(pytorch, tmp_path, code, name):
    run("line.py", tmp_path, ("# between", code)).gives({name: "error"} if name else {})


@pytest.mark.more
def test_a_missing_broadcast_stays_the_cause_when_the_weights_are_also_shrunk(pytorch, tmp_path):
    no_broadcast = ("hvd.broadcast_parameters(model.state_dict(), root_rank=0)", "")
    equal_bias = ("# before", "torch.nn.init.zeros_(model.bias)")
    shrinking = ("# between", "model.weight.data *= 0.9")
    run("line.py", tmp_path, no_broadcast, equal_bias, shrinking).gives({"no-broadcast": "error"})


@pytest.mark.full
def test_a_gan_that_is_updated_by_hand_is_judged_by_its_real_samples(pytorch, tmp_path):
    report = run("adversaries.py", tmp_path, ("set_epoch(epoch)", "set_epoch(0)"))
    report.gives({"no-reshuffle": "warning"})
    assert {"same-data", "not-averaged"} <= report.names("checked")


@pytest.mark.full
@pytest.mark.parametrize(
    ("edit", "alarms"),
    [
        (("hvd.size(), hvd.rank()", "hvd.size(), 0"), {"same-data": "error"}),
        (("1 + hvd.rank()", "1"), {"same-data": "error"}),
        (("hvd.allreduce(weight.grad)", "weight.grad"), {"not-averaged": "error"}),
    ],
)
def test_and_its_faults_are_found(pytorch, tmp_path, edit, alarms):
    run("adversaries.py", tmp_path, edit).gives(alarms)


@pytest.mark.full
@pytest.mark.parametrize("averages", [True, False])
def test_updates_by_hand_under_a_tape(tensorflow, tmp_path, averages):
    by_hand = (
        "for gradient, weight in zip(gradients, model.trainable_variables):\n"
        "        weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))"
    )
    edits = [
        ("optimizer = tf.keras.optimizers.Adam(schedule)", ""),
        ("optimizer.apply_gradients(zip(gradients, model.trainable_variables))", by_hand),
        (
            "hvd.DistributedGradientTape(tape)",
            "hvd.DistributedGradientTape(tape)" if averages else "tape",
        ),
    ]
    run("tape.py", tmp_path, *edits).gives({} if averages else {"not-averaged": "error"})


@pytest.mark.full
@pytest.mark.parametrize("averages", [True, False])
def test_updates_by_hand_in_gluon(mxnet, tmp_path, averages):
    gradient = "hvd.allreduce(weight.grad(), name=name)" if averages else "weight.grad()"
    edits = [
        ("trainer = mx.gluon", "# trainer = mx.gluon"),
        ("hvd.allreduce_(weight.grad(), name=name)", f"weight.data()[:] -= 0.001 * {gradient}"),
        ("    trainer.step(16)\n", ""),
    ]
    run("deferred.py", tmp_path, *edits).gives({} if averages else {"not-averaged": "error"})


@pytest.mark.full
@pytest.mark.parametrize(("target", "level"), [("1", "error"), ("hvd.rank()", "warning")])
def test_one_batch_on_all_ranks_may_have_other_targets(pytorch, tmp_path, target, level):
    edits = ("torch.randn(8, 4)", "torch.eye(4)"), ("inputs.sum(1, keepdim=True)", target)
    run("line.py", tmp_path, *edits).gives({"same-data": level})


def test_state_that_one_rank_has_loaded(pytorch, tmp_path):
    load = "if hvd.rank() == 0:\n    optimizer.state[model.bias]['momentum_buffer'] = torch.ones(1)"
    report = run("line.py", tmp_path, ("# before", load)).gives({"no-broadcast": "error"})
    assert "the optimizer's state differs" in report.cause("no-broadcast")
    assert report.names("not_checked") == EPOCH_CHECKS | {"differs-from-one-process"}


@pytest.mark.full
def test_weights_that_are_averaged_in_place_of_gradients_pass(pytorch, tmp_path):
    average = "for weight in model.parameters():\n        hvd.allreduce_(weight.data)"
    run("line.py", tmp_path, (WRAP, ""), ("# between", average)).gives({})


@pytest.mark.full
def test_a_broadcast_in_each_step_is_no_averaging(pytorch, tmp_path):
    send = "hvd.broadcast_parameters(model.state_dict(), 0)"
    run("line.py", tmp_path, (WRAP, ""), ("# between", send)).gives({"not-averaged": "error"})


@pytest.mark.full
def test_groups_of_ranks_may_train_different_models(pytorch, tmp_path):
    sets = "sets = [hvd.ProcessSet([0, 1]), hvd.ProcessSet([2, 3])]\nhvd.init(process_sets=sets)"
    own = WRAP.replace("())", "(), process_set=sets[hvd.rank() // 2])")
    run("line.py", tmp_path, ("hvd.init()", sets), (WRAP, own), words=["-np", 4]).gives({})
