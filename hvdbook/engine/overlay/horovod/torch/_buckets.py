"""Sends one optimizer's gradients: by the plan during backward(), and the rest afterwards."""

from __future__ import annotations

from horovod.torch import _transfers
from horovod.torch._negotiation import OfAParameter, OfTheRank
from horovod.torch._plan import Plan
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot
from horovod.torch._transfers import Transfer
from torch import Tensor

Rows = dict[Slot, OfAParameter]
Averages = dict[Slot, Tensor]


class Buckets:
    def __init__(self, settings: Settings, slots: list[Slot], label: str) -> None:
        self.settings = settings
        self.under_way: list[Transfer] = []
        self.follow(slots, label)

    def follow(self, slots: list[Slot], label: str) -> None:
        self.slots = slots
        self.label = label
        self.known_plan: Plan | None = None

    @property
    def plan(self) -> Plan:
        """Until a negotiation has made one, the plan has no gradients."""
        self.known_plan = self.known_plan or Plan(self.slots, [], self.settings, self.label)
        return self.known_plan

    def drop_an_outdated_plan(self) -> None:
        if self.known_plan and not self.known_plan.fits_the_parameters():
            self.known_plan = None

    def seal(self) -> None:
        if self.known_plan:
            self.known_plan.seal()

    # ---- During backward() ----

    def send_if_ready(self, slot: Slot) -> None:
        """The bucket of this slot, if it has all its gradients."""
        number = self.plan.number_of.get(slot)
        if number is None:
            return
        bucket = self.plan.buckets[number]
        if all(map(self.is_ready, bucket.latest_first)):
            self.under_way.append(bucket.start())
            for each in bucket.slots:
                each.sent, each.bucket = True, number

    def is_ready(self, slot: Slot) -> bool:
        if slot.sent or not slot.local or slot.passes < self.settings.backward_passes_per_step:
            return False
        return self.settings.sparse_as_dense or not slot.local.tensor.is_sparse

    # ---- After a negotiation ----

    def finish_what_was_sent(self, head: OfTheRank, rows: Rows, last: Averages) -> Averages:
        """All ranks take part in what any has started. Returns the averages that are up to date."""
        expected: dict[int, list[Slot]] = {}
        for slot, row in rows.items():
            if row.sent and not slot.sent:
                expected.setdefault(row.bucket // row.sent, []).append(slot)
            slot.sent = slot.spoiled = False
        started, self.under_way = self.under_way, []
        started += [self.plan.bucket_of(slots).start() for slots in expected.values()]
        averages = _transfers.finish_all(started)
        if head.planned < head.ranks:  # the ranks may have put the gradients in different places
            self.known_plan = None
            return {}
        return {slot: each for slot, each in averages.items() if not rows[slot].spoiled} | last

    def fetch_averages(self, head: OfTheRank, rows: Rows, arrived: Averages) -> Averages:
        wanted = [slot for slot, row in rows.items() if row.wanted]
        sparse = [s for s in wanted if rows[s].is_sparse and not self.settings.sparse_as_dense]
        dense = set(wanted).difference(sparse)
        if not dense <= self.plan.slots:
            self.known_plan = self.new_plan(dense | self.plan.slots, head, rows)

        late = self.plan.buckets_for(dense.difference(arrived))
        transfers = [bucket.start(may_overwrite=True) for bucket in late]
        for slot in sparse:
            transfers.append(_transfers.start_sparse(slot, rows[slot].sparse_dim, self.settings))
        averages = {slot: average for slot, average in arrived.items() if slot in dense}
        return averages | _transfers.finish_all(transfers)

    def new_plan(self, slots: set[Slot], head: OfTheRank, rows: Rows) -> Plan:
        for slot in slots:
            slot.is_channels_last = rows[slot].channels_last == head.ranks
        by_arrival = sorted(slots, key=lambda slot: (rows[slot].arrival, slot.name))
        return Plan(self.slots, by_arrival, self.settings, self.label)
