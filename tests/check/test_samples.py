"""The judgement of samples, on seeded ways to deal them out. No rank is launched."""

import random
import struct

import pytest

from hvdbook.check import samples
from hvdbook.check.records import Rank, Source
from hvdbook.check.verdict import Verdict

EPOCHS = 3
SEEDS = range(12)


def shuffled(items, *seed):
    return random.Random(str(seed)).sample(list(items), len(items))


def sampler(count, rank, size, epoch):
    order = shuffled(range(count), epoch)
    return (order + order[: -count % size])[rank::size]


def own_shard(count, rank, size, epoch):
    return shuffled(range(count)[rank::size], rank, epoch)


def with_duplicates(count, rank, size, epoch):
    return [sample % (count // 2) for sample in sampler(count, rank, size, epoch)]


def few_kinds(count, rank, size, epoch):
    return [sample % 5 for sample in sampler(count, rank, size, epoch)]


def with_replacement(count, rank, size, epoch):
    return random.Random(f"{rank} {epoch}").choices(range(count), k=count // size)


def rotating_shards(count, rank, size, epoch):
    return own_shard(count, (rank + epoch) % size, size, epoch)


def beside_fixed_points(count, rank, size, epoch):
    return sampler(count, rank, size, epoch)


def one_shard(count, rank, size, epoch):
    return sampler(count, 0, size, epoch)


def two_ranks_alike(count, rank, size, epoch):
    return sampler(count, max(rank - 1, 0), size, epoch)


def no_stride(count, rank, size, epoch):
    return shuffled(range(count), epoch)[rank:]


def overlapping_shards(count, rank, size, epoch):
    start = rank * count // size
    return shuffled(range(start, start + 3 * count // (2 * size)), rank, epoch)


def whole_set(count, rank, size, epoch):
    return shuffled(range(count), rank, epoch)


def seed_by_rank(count, rank, size, epoch):
    return whole_set(count, rank, size, epoch)[rank::size]


def no_set_epoch(count, rank, size, epoch):
    return sampler(count, rank, size, 0)


def verdict_on(deal, seed, epochs=EPOCHS):
    draw = random.Random(seed)
    count, size, batch_size = draw.randrange(600, 1500), draw.randint(2, 4), draw.choice([1, 7, 32])
    keeps_the_last = draw.random() < 0.5
    ranks = []
    for number in range(size):
        batches = []
        for epoch in range(epochs):
            order = deal(count, number, size, epoch)
            for start in range(0, len(order), batch_size):
                batch = order[start : start + batch_size]
                if keeps_the_last or len(batch) == batch_size:
                    batch += range(-40, 0) if deal is beside_fixed_points else []
                    batches.append(struct.pack(f"{len(batch)}q", *batch))
        ranks.append(Rank(number, sources={"model": Source(9, [])}, batches={"model": batches}))
    verdict = Verdict(size)
    samples.judge(ranks, "pytorch", verdict)
    return verdict


@pytest.mark.parametrize(
    ("deal", "alarms"),
    [
        (sampler, {}),
        (own_shard, {}),
        (with_duplicates, {}),
        (few_kinds, {}),
        (with_replacement, {}),
        (rotating_shards, {}),
        (beside_fixed_points, {}),
        (one_shard, {"same-data": "error"}),
        (two_ranks_alike, {"same-data": "error"}),
        (overlapping_shards, {"same-data": "error"}),
        (whole_set, {"same-data": "warning"}),
        (seed_by_rank, {"same-data": "warning"}),
        (no_set_epoch, {"no-reshuffle": "warning"}),
    ],
)
def test_a_way_to_deal_gives_these_alarms(deal, alarms):
    for seed in SEEDS:
        findings = verdict_on(deal, seed).findings
        assert {found.name: found.level for found in findings} == alarms, (seed, findings)


def test_a_slice_without_its_stride_is_found():
    for seed in SEEDS:
        assert [found.name for found in verdict_on(no_stride, seed).findings] == ["same-data"]


@pytest.mark.parametrize("deal", [sampler, no_set_epoch])
def test_one_epoch_proves_nothing_of_the_order(deal):
    for seed in SEEDS:
        verdict = verdict_on(deal, seed, epochs=1)
        assert not verdict.findings and "no-reshuffle" in verdict.not_checked, seed
