"""Averages one optimizer's gradients by the time that backward() returns.

An exchange has three parts:

1. During backward(), each gradient's allreduce starts as soon as the gradient is there.
2. At the end of backward(), or in synchronize(), the ranks vote: each tells what it has and
   what it has sent.
3. Each rank sends what the others expect of it, with zeros for a layer that it skipped.

On one host's CPUs, part 1 is left out: it would only interrupt backward(), on the same cores. There
a small model's gradients travel with the vote, and a large one's are averaged in place after it.

If every rank's backward pass reached every parameter, step() has nothing left to do. Otherwise a
rank may yet run another pass, and so step() votes again, until all ranks have finished.

A rank may also be waiting in a collective that the others reach only after backward(). The
background thread sees such a stalemate, and backward() then returns with the rank's own gradients.
The exchange goes on in the next backward pass, or in step().
"""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable

import torch
from horovod.common.exceptions import HorovodInternalError
from horovod.torch import _backward, _ballot, _parcel, _transfers, _wire, mpi_ops
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot, Stamp
from horovod.torch._transfers import Bucket, Transfer

WITH_A_GRAPH = (
    "Horovod cannot average gradients from backward(create_graph=True). "
    "Use torch.autograd.grad(..., create_graph=True) for them, and hvd.allreduce its results."
)
OUT_OF_STEP = (
    "The ranks are out of step: some have called optimizer.step(), and others have run another "
    "backward pass or skipped the step. Give backward_passes_per_step the most passes that a rank "
    "runs for a step. For gradients on one rank alone, use torch.autograd.grad()."
)
EDITED = (
    "Gradients were changed before they were averaged, so clipping or unscaling has seen only this "
    "rank's. A rank ran fewer than backward_passes_per_step passes, or was waiting in another "
    "collective. Call optimizer.synchronize() before you change them."
)
EDITED_APART = (
    "Some ranks have changed their gradients, as by clipping, while others were still running "
    "backward passes for this step. Call optimizer.synchronize() on all ranks before the change."
)
MIXED_UP = (
    "Several optimizers have parameters of the same names and shapes, and the ranks seem to be "
    "using different ones. Name them apart, as in model.named_parameters(prefix='first')."
)

living: weakref.WeakSet[Averager] = weakref.WeakSet()
serials = itertools.count()
made_so_far: Counter[str] = Counter()
stalemates = mpi_ops.mpi_lib.horovod_torch_deadlocks


def take_over(parameters: Iterable[torch.Tensor], heir: Averager | None) -> None:
    """A parameter is averaged once, by the newest optimizer that holds it."""
    taken = set(parameters)
    for earlier in list(living):
        given_up = taken & {*earlier.slots, *earlier.heirs}
        if given_up and earlier is not heir:
            earlier.heirs.update(dict.fromkeys(given_up, heir))
            earlier.track({slot.parameter: slot.name for slot in earlier.slots.values()})


def on_gradient(averager: weakref.ref[Averager], parameter: torch.Tensor) -> None:
    """The reference is weak, so that dropping an optimizer ends its averaging."""
    found = averager()
    if found:
        found.on_gradient(found.slots[parameter])


def before_accumulating(averager: weakref.ref[Averager], slot: weakref.ref[Slot], _: tuple) -> None:
    found, its_slot = averager(), slot()
    if found and its_slot:
        _transfers.own_part(its_slot, found.settings)


class Averager:
    def __init__(self, settings: Settings, names: dict[torch.Tensor, str]) -> None:
        self.settings = settings
        self.serial = next(serials)
        self.slots: dict[torch.Tensor, Slot] = {}
        self.by_name: list[Slot] = []  # the order that all ranks share
        self.names: set[str] = set()
        self.heirs: dict[torch.Tensor, Averager | None] = {}
        self.label = ""  # the name of its vote
        self.stalemates_seen = 0
        self.start_afresh()
        self.track(names)
        self.ordinal = made_so_far[self.label] % 100  # its square must fit the ballot
        made_so_far[self.label] += 1
        living.add(self)

    def __del__(self) -> None:
        for slot in self.slots.values():
            slot.stop_watching()

    def start_afresh(self) -> None:
        """With the state that a new worker has."""
        self.generation = _wire.generation
        self.plan: dict[Slot, Bucket] = {}  # the groups of the last exchange
        self.under_way: dict[Bucket, Transfer] = {}
        self.vote: int | None = None  # its handle
        self.parcel: _parcel.Parcel | None = None  # if the gradients travel with it
        self.failure: HorovodInternalError | None = None
        self.exchanges = 0  # since the last step
        self.in_backward = False
        self.may_send_early = False
        for slot in self.slots.values():
            slot.sent = False
        self.forget_the_step()

    def forget_the_step(self) -> None:
        self.passes = 0
        self.settled = False  # all ranks have the averages, and none will add to them
        for slot in self.slots.values():
            slot.forget_the_step()

    def forget_the_averages(self) -> None:
        for slot in self.slots.values():
            slot.averaged = None

    def track(self, names: dict[torch.Tensor, str]) -> None:
        """Follow these parameters from now on, but for those that a newer optimizer has taken."""
        ours = [parameter for parameter in names if parameter not in self.heirs]
        if list(map(id, ours)) == list(map(id, self.slots)):
            return
        take_over([parameter for parameter in ours if parameter not in self.slots], self)
        earlier, self.slots = self.slots, {}
        for position, parameter in enumerate(ours):
            slot = earlier.pop(parameter, None) or self.new_slot(parameter, names[parameter])
            slot.position = position
            self.slots[parameter] = slot
        for slot in earlier.values():
            slot.stop_watching()
        self.by_name = sorted(self.slots.values(), key=lambda slot: slot.name)
        self.names = {slot.name for slot in self.by_name}
        outline = [(slot.name, tuple(slot.parameter.shape)) for slot in self.by_name]
        self.label = f"gradients.{zlib.crc32(repr(outline).encode()):08x}"
        self.plan, self.settled = {}, False

    def new_slot(self, parameter: torch.Tensor, name: str) -> Slot:
        slot = Slot(parameter, name)
        slot.watch(functools.partial(on_gradient, weakref.ref(self)))
        return slot

    def is_active(self) -> bool:
        if self.generation != _wire.generation:
            self.start_afresh()
        members = self.settings.process_set
        return mpi_ops.is_initialized() and members.included() and members.size() > 1

    def others(self) -> list[Averager]:
        return [other for other in living if other is not self and other.slots]

    def is_in_shared_memory(self) -> bool:
        return self.by_name[0].parameter.is_cpu and _transfers.share_memory(self.settings)

    def has_its_own_names(self) -> bool:
        """Two collectives of one name cannot be under way together."""
        return all(self.names.isdisjoint(other.names) for other in self.others())

    def on_gradient(self, slot: Slot) -> None:
        if not self.in_backward or self.generation != _wire.generation:
            if not self.is_active():
                return
            self.in_backward = True
            self.may_send_early = not self.is_in_shared_memory() and self.has_its_own_names()
        gradient = slot.parameter.grad
        if gradient is None:
            return
        if gradient.requires_grad:
            raise RuntimeError(WITH_A_GRAPH)
        _backward.tell_at_the_end([self])
        self.settled = False
        slot.local, slot.averaged, slot.spoiled = Stamp(gradient), None, slot.sent
        if slot.last_pass != self.passes:
            slot.last_pass = self.passes
            slot.passes += 1
        bucket = (slot,) if self.settings.groups is None else self.plan.get(slot)
        if bucket and self.may_send_early and not self.failure and all(map(self.is_ready, bucket)):
            try:
                self.send(bucket)
            except HorovodInternalError as error:
                self.failure = error

    def is_ready(self, slot: Slot) -> bool:
        if slot.sent or not slot.local or slot.passes < self.settings.backward_passes_per_step:
            return False
        return self.settings.sparse_as_dense or not slot.local.tensor.is_sparse

    def send(self, bucket: Bucket) -> None:
        self.under_way[bucket] = _transfers.start_dense(bucket, self.settings)
        for slot in bucket:
            slot.sent = True

    def end_of_backward(self) -> None:
        if not self.in_backward:  # a hook of the user's has called step()
            return
        self.in_backward = False
        self.passes += 1
        if self.passes >= self.settings.backward_passes_per_step and not self.failure:
            try:
                self.exchange(final=False)
            except HorovodInternalError as error:
                # The others may have ended, and this rank want its gradients for itself.
                self.failure = error

    def synchronize(self) -> None:
        """Finish the exchanges of this step, here and for the parameters that others have taken."""
        if self.slots and self.is_active():
            if self.failure:
                failure = self.failure
                self.start_afresh()
                raise failure
            if any(slot.was_edited and slot.parameter.grad is not None for slot in self.by_name):
                warnings.warn(EDITED, stacklevel=4)
            if any(slot.average_was_replaced for slot in self.by_name):
                self.settled = False
            while not self.settled:
                self.exchange(final=True)
        self.end_the_step()
        for heir in sorted(set(filter(None, self.heirs.values())), key=lambda each: each.serial):
            heir.synchronize()

    def end_the_step(self) -> None:
        self.exchanges = 0
        self.in_backward = False
        self.forget_the_step()

    @torch.no_grad()
    def exchange(self, final: bool) -> None:
        """`final` tells that this rank has finished its backward passes for this step."""
        tally = self.hold_a_vote(final)
        if tally is None:
            return
        head, rows = tally
        if not head.in_step:
            raise RuntimeError(OUT_OF_STEP)
        if not head.same_optimizer and any(o.label == self.label for o in self.others()):
            warnings.warn(MIXED_UP, stacklevel=2)
        votes = dict(zip(self.by_name, rows))
        all_final = head.final == head.voters
        edited_by_some = [slot for slot in votes if 0 < votes[slot].edited < head.voters]
        if edited_by_some and head.final and not all_final:
            raise RuntimeError(EDITED_APART)
        edits = self.fetch_edits(edited_by_some, votes) if all_final else {}
        if self.exchanges:
            for slot in votes:
                slot.accept_edits()
        for slot, average in (self.fetch_averages(votes) | edits).items():
            wants_sparse = votes[slot].is_sparse and not average.is_sparse
            slot.receive(average.to_sparse(votes[slot].sparse_dim) if wants_sparse else average)
            if self.settings.op == mpi_ops.Sum:
                self.guard_the_sum(slot)
        self.exchanges += 1
        # Ranks that go on from backward() may clip, which one that is in step() has missed.
        self.settled = all_final or not (head.unfinished or head.final)

    def hold_a_vote(self, final: bool) -> _ballot.Tally | None:
        """None in a stalemate. Otherwise every rank is here now, and further waits are safe."""
        while True:
            if self.vote is None:
                self.vote = self.cast_a_vote(final)
            if not final and not mpi_ops.mpi_lib.horovod_torch_wait_while_training(self.vote, 1, True):
                return None
            handle, self.vote = self.vote, None
            sums = mpi_ops.synchronize(handle)
            head, rows = _ballot.unpack(self.parcel.tally() if self.parcel else sums)
            if not head.stale and stalemates() == self.stalemates_seen:
                return head, rows

    def cast_a_vote(self, final: bool) -> int:
        passes = self.settings.backward_passes_per_step
        unreached = any(s.passes < passes and s.parameter.requires_grad for s in self.by_name)
        head = _ballot.OfTheRank(
            voters=1,
            stale=stalemates() != self.stalemates_seen,
            final=final,
            unfinished=unreached and not final,
            later=self.exchanges > 0,
            ordinal=self.ordinal,
            ordinal_squared=self.ordinal**2,
        )
        self.stalemates_seen = stalemates()
        rows = [self.vote_on(slot, final) for slot in self.by_name]
        numbers = _ballot.pack(head, rows)
        if self.is_in_shared_memory() and _parcel.can_carry(self.by_name, self.settings):
            self.parcel = _parcel.Parcel(numbers, self.by_name)
            ballot = self.parcel.tensor
        else:
            self.parcel = None
            # On the gradients' device, where a rank that has joined makes its zeros.
            ballot = self.by_name[0].parameter.new_tensor(numbers, dtype=torch.int32)
        members = self.settings.process_set
        return mpi_ops.allreduce_async_(ballot, None, self.label, mpi_ops.Sum, process_set=members)

    def vote_on(self, slot: Slot, final: bool) -> _ballot.OfAParameter:
        gradient = slot.parameter.grad
        present = gradient is not None
        sparse = present and gradient.is_sparse
        # A script may also set gradients by hand, and no hook sees that.
        by_hand = final and not (self.exchanges and slot.averaged)
        return _ballot.OfAParameter(
            wanted=present and (slot.local is not None or by_hand),
            edited=self.exchanges > 0 and slot.average_was_edited,
            replaced=final and self.exchanges > 0 and slot.average_was_replaced,
            sent=slot.sent,
            spoiled=slot.spoiled or (slot.sent and slot.was_edited),
            dense=present and not sparse,
            sparse=sparse,
            sparse_dims=gradient.sparse_dim() if sparse else 0,
            position=slot.position,
        )

    def fetch_edits(
        self, slots: list[Slot], votes: dict[Slot, _ballot.OfAParameter]
    ) -> dict[Slot, torch.Tensor]:
        transfers = [
            _transfers.start_edited(
                slot, slot.average_was_edited, votes[slot].edited, self.settings
            )
            for slot in slots
            if not (votes[slot].wanted or votes[slot].sent)
        ]
        return _transfers.finish_all(transfers)

    def fetch_averages(self, votes: dict[Slot, _ballot.OfAParameter]) -> dict[Slot, torch.Tensor]:
        # First finish what any rank has started.
        for slot, vote in votes.items():
            if vote.sent and not slot.sent:
                self.send(self.plan.get(slot, (slot,)))
        started, self.under_way = list(self.under_way.values()), {}
        early = _transfers.finish_all(started)
        if self.parcel:
            early |= self.parcel.averages(self.settings.process_set.size())
        for slot in votes:
            slot.sent = slot.spoiled = False

        wanted = [slot for slot, vote in votes.items() if vote.wanted or vote.replaced]
        wanted.sort(key=lambda slot: votes[slot].position)
        as_dense = self.settings.sparse_as_dense
        dense = [slot for slot in wanted if as_dense or not votes[slot].is_sparse]
        averages = {
            slot: early[slot] for slot in dense if slot in early and not votes[slot].spoiled
        }

        left = [slot for slot in dense if slot not in averages]
        transfers = [
            _transfers.start_dense(bucket, self.settings, may_overwrite=True)
            for bucket in _transfers.buckets(left, self.settings)
        ]
        for slot in wanted:
            if votes[slot].is_sparse and not as_dense:
                sparse_dim = votes[slot].sparse_dim
                transfers.append(_transfers.start_sparse(slot, sparse_dim, self.settings))
        if dense:  # the second vote of a step has none
            groups = _transfers.buckets(dense, self.settings)
            self.plan = {slot: bucket for bucket in groups for slot in bucket}
        return averages | _transfers.finish_all(transfers)

    def guard_the_sum(self, slot: Slot) -> None:
        """A further backward pass must not add to the sum on every rank."""
        if slot.accumulator is None and slot.parameter.requires_grad:
            with torch.enable_grad():
                slot.accumulator = torch.autograd.graph.get_gradient_edge(slot.parameter).node
            references = weakref.ref(self), weakref.ref(slot)
            slot.accumulator.register_prehook(functools.partial(before_accumulating, *references))

    def forget_overwritten_averages(self) -> None:
        """Before a second synchronize(): the script may have put new gradients in their place."""
        if not self.exchanges:
            for slot in self.slots.values():
                if slot.averaged and not slot.averaged.matches(slot.parameter.grad):
                    slot.averaged = None
