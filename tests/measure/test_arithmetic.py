"""Sizes, ratios, and the model."""

import random

import pytest

from hvdbook.launch import launcher
from hvdbook.measure import scaling, scaling_report
from hvdbook.measure.prediction import Model
from tests.support.jobs import hvdbook


def run(number, ranks, speed, apart=False, data=None):
    facts = {"round": number, "ranks": ranks, "apart": apart, "images_per_second": speed}
    return {**facts, "peak_mb": 1, "data_share": data, "step_ms": data and 30}


@pytest.mark.parametrize("seed", range(20))
def test_a_machines_drift_from_round_to_round_cancels_out(seed):
    rng, runs = random.Random(seed), []
    for number in range(rng.randint(1, 7)):
        pace = rng.uniform(1, 100)
        runs += [run(number, 2, 2 * pace), run(number, 8, 6 * pace)]
        runs += [run(number, 8, 7.5 * pace, apart=True, data=0.25)]
    rng.shuffle(runs)
    small, large = scaling_report.summarise(runs)
    assert list(large["efficiency"].values()) == pytest.approx([0.75] * 3)
    expected = {"ms": 37.5, "data": 0.2, "compute": 0.6, "allreduce": 0.2}
    assert large["step"] == pytest.approx(expected) and small["step"] is None


def test_noise_makes_no_share_negative():
    (size,) = scaling_report.summarise([run(1, 2, 11), run(1, 2, 10, apart=True, data=0.5)])
    assert [size["step"][part] for part in scaling_report.PARTS] == [0.5, 0.5, 0]


def test_only_a_crowded_host_is_named():
    runs = [{"ranks": 7, "hosts": {"a": [4, 4], "b": [3, 2]}}, {"ranks": 1, "hosts": {"b": [1, 2]}}]
    (warning,) = scaling_report.warnings(runs)
    assert warning.startswith("3 ranks outnumber the 2 core(s) of b.")


@pytest.mark.parametrize(
    ("hosts", "sizes", "fullest"),
    [
        ("a:4,b:4", [1, 2, 4, 8], 4),
        ("a:1,b:5", [1, 2, 4, 6], 5),
        ("localhost:1,127.0.0.1:1", [1, 2], 2),
    ],
)
def test_hosts_decide_the_sizes_and_the_sharing(hosts, sizes, fullest):
    job = launcher.Job(None, [], 1, hosts)
    assert scaling.default_sizes(job) == sizes
    assert scaling.fullest_host(scaling.slots_of(job, sizes[-1]), sizes[-1]) == fullest


def test_a_prediction_worked_out_by_hand():
    """On 8 ranks each sends 175 MB in 175 ms, after 7 or 3 rounds of 5 ms; 50 ms are hidden."""
    facts = "--step-ms 100 --gradient-mb 100 --latency-ms 5 --mb-per-second 1000 --overlap 0.5"
    lines = hvdbook("predict", *facts.split()).ok().output.splitlines()
    assert "prediction" in lines[0] and lines[3].split() == ["8", "210.0", "38%", "190.0", "42%"]
    assert [int(line.split()[0]) for line in lines[3:10]] == [8, 16, 32, 64, 128, 256, 512]
    for bad in ("0", "nan", "inf", "fast"):
        hvdbook("predict", *facts.split(), "--mb-per-second", bad).fails_with("--mb-per-second")


@pytest.mark.parametrize("seed", range(20))
def test_predicted_efficiency_starts_at_one_and_never_rises(seed):
    rng = random.Random(seed)
    model = Model(*(10 ** rng.uniform(-2, 3) for _ in range(4)), rng.random())
    ring, tree = ([model.efficiency(n, kind) for n in range(1, 513)] for kind in (False, True))
    assert ring[0] == tree[0] == 1 and ring[1] == tree[1]
    assert ring == sorted(ring, reverse=True) and tree == sorted(tree, reverse=True)
    assert all(0 < a <= b for a, b in zip(ring, tree))
