"""The reducer averages one optimizer's gradients by the time that backward() returns.

A reduction has three parts:

1. During backward(), each bucket's allreduce starts as soon as its gradients are there.
2. At the end of backward(), or in synchronize(), the ranks negotiate: each tells what it has and
   what it has sent. These counts travel in the last bucket, which ends an ordinary step.
3. Each rank sends what the others still expect of it, with zeros for a layer that it skipped.

The first reduction has no part 1, as it makes the plan of the buckets. On one host's CPUs, part 1
is always left out: it would only interrupt backward(), on the same cores.

State        | Entered when                         | The gradients are | synchronize() and step()
-------------|--------------------------------------|-------------------|-------------------------
ACCUMULATING | a step or a backward pass begins     | this rank's own   | reduce
DEFERRED     | backward() meets a deadlock          | this rank's own   | reduce
PROVISIONAL  | a reduction ends, but a rank skipped | averages so far   | reduce what ranks have
             | a layer, or was already in step()    |                   | added since
REDUCED      | any other reduction ends             | averages          | compare edits, if any
FAILED       | a collective fails in backward()     | this rank's own   | raise that error

In a deadlock, other ranks wait in a collective that this one reaches only after backward(). So
backward() returns, and its negotiation stays under way. To change a gradient that is still this
rank's own is an error, as clipping would see the wrong one.
"""

from __future__ import annotations

import enum
import functools
import gc
import threading
import weakref

import torch
from horovod.common.exceptions import HorovodInternalError
from horovod.torch import _backward, _edits, _library, _negotiation, _stamps, _transfers, mpi_ops
from horovod.torch._backward import untraced
from horovod.torch._buckets import Buckets
from horovod.torch._edits import Edits
from horovod.torch._flat_bucket import Buffer
from horovod.torch._negotiation import OfAParameter, Outcome
from horovod.torch._settings import Settings
from horovod.torch._slot import Slot
from horovod.torch._stamps import Stamp
from horovod.torch._tracker import Tracker

WITH_A_GRAPH = (
    "Horovod cannot average gradients from backward(create_graph=True). "
    "Use torch.autograd.grad(..., create_graph=True) for them, and hvd.allreduce its results."
)
State = enum.Enum("State", "ACCUMULATING DEFERRED PROVISIONAL REDUCED FAILED")

deadlocks = _library.mpi_lib.horovod_torch_deadlocks


def on_gradient(reducer: weakref.ref[Reducer], parameter: torch.Tensor) -> None:
    """The reference is weak, so that dropping an optimizer ends its averaging."""
    found = reducer()
    if found:
        found.on_gradient(found.slots[parameter])


def before_accumulating(reducer: weakref.ref[Reducer], slot: weakref.ref[Slot], _: tuple) -> None:
    found, its_slot = reducer(), slot()
    if found and its_slot:
        _edits.note_before_a_further_pass(its_slot)
        _transfers.own_part(its_slot, found.settings)


class Reducer(Tracker):
    def __init__(self, settings: Settings, names: dict[torch.Tensor, str]) -> None:
        super().__init__()
        self.settings = settings
        self.deadlocks_seen = 0
        self.start_afresh()
        self.track(names)
        self.note_the_thread()

    def on_other_parameters(self) -> None:
        self.buckets.follow(self.by_name, self.label)
        self.reopen()

    def note_the_thread(self) -> None:
        _library.training_threads[self] = threading.current_thread()

    def watch(self, slot: Slot) -> Slot:
        slot.watch(functools.partial(untraced(on_gradient), weakref.ref(self)))
        return slot

    def is_active(self) -> bool:
        if self.generation != _library.generation:
            self.start_afresh()
        members = self.settings.process_set
        return mpi_ops.is_initialized() and members.included() and members.size() > 1

    # ---- From one step to the next ----

    def start_afresh(self) -> None:
        """With the state that a new worker has."""
        self.generation = _library.generation
        self.state = State.ACCUMULATING
        self.failure: HorovodInternalError | None = None
        self.buckets = Buckets(self.settings, self.by_name, self.label)
        self.negotiation: tuple[int, Buffer] | None = None  # its handle, and where it arrives
        self.arrivals = 0  # in this backward pass
        self.may_send_early = False
        for slot in self.slots.values():
            slot.sent = False
        self.end_the_step()

    def reopen(self) -> None:
        if self.state != State.FAILED:
            self.state = State.ACCUMULATING

    def end_the_step(self) -> None:
        self.has_reduced = False  # since the last step
        self.in_backward = False
        self.forget_the_step()

    def forget_the_step(self) -> None:
        self.passes = 0
        self.saw_averages = False
        self.reopen()
        for slot in self.slots.values():
            slot.forget_the_step()

    def forget_the_averages(self) -> None:
        for slot in self.slots.values():
            slot.averaged = None

    def forget_overwritten_averages(self) -> None:
        """Before a second synchronize(): the script may have put new gradients in their place."""
        if not self.has_reduced:
            for slot in self.slots.values():
                if slot.averaged and not slot.averaged.matches(slot.parameter.grad):
                    slot.averaged = None

    # ---- During backward() ----

    def on_gradient(self, slot: Slot) -> None:
        if not self.in_backward or self.generation != _library.generation:
            if not self.is_active():
                return
            self.in_backward = True
            self.arrivals = 0
            self.buckets.drop_an_outdated_plan()
            plan = self.buckets.plan
            may_overlap = bool(plan.buckets) and not plan.in_shared_memory
            self.may_send_early = may_overlap and self.has_its_own_names()
        gradient = slot.parameter.grad
        if gradient is None:
            return
        if gradient.requires_grad:
            raise RuntimeError(WITH_A_GRAPH)
        self.reopen()
        slot.local, slot.averaged, slot.spoiled = Stamp(gradient), None, slot.sent
        if slot.last_pass != self.passes:
            slot.last_pass = self.passes
            slot.passes += 1
        slot.arrival = self.arrivals
        self.arrivals += 1
        slot.stream = torch.cuda.current_stream(gradient.device) if gradient.is_cuda else None
        if self.may_send_early and not self.failure:
            try:
                self.buckets.send_if_ready(slot)
            except HorovodInternalError as error:
                self.state, self.failure = State.FAILED, error
        if not _backward.is_compiled():
            _backward.tell_at_the_end([self])
        elif all(map(self.is_reached_or_frozen, self.slots.values())):
            self.end_of_backward()
        else:  # if no further gradient comes, the script gets this rank's own
            slot.local.seal()

    def is_reached_or_frozen(self, slot: Slot) -> bool:
        return slot.last_pass == self.passes or not slot.parameter.requires_grad

    @torch.no_grad()
    def end_of_backward(self) -> None:
        if not self.in_backward:  # a hook of the user's has called step()
            return
        self.in_backward = False
        self.passes += 1
        for slot in self.slots.values():
            if slot.local and slot.last_pass == self.passes - 1:
                self.accept_what_hooks_did(slot)
        if self.passes >= self.settings.backward_passes_per_step and not self.failure:
            try:
                self.reduce(edits=None)
            except HorovodInternalError as error:
                # The others may have ended, and this rank want its gradients for itself.
                self.state, self.failure = State.FAILED, error
        self.buckets.seal()
        for slot in self.slots.values():
            if slot.stamp:
                slot.stamp.seal()
            if slot.local:
                self.watch_the_next_pass(slot)

    def accept_what_hooks_did(self, slot: Slot) -> None:
        gradient = slot.parameter.grad
        if slot.local and not slot.local.matches(gradient):
            slot.local = None if gradient is None else Stamp(gradient)
            slot.spoiled = slot.sent

    # ---- In synchronize() and step() ----

    def raise_any_failure(self) -> None:
        if self.is_active() and self.failure:
            failure = self.failure
            self.start_afresh()
            raise failure
        for owner in self.owners():
            owner.raise_any_failure()

    @torch.no_grad()
    def synchronize(self) -> None:
        """Finish this step's reductions, here and for the parameters that others have taken."""
        self.raise_any_failure()
        if self.slots and self.is_active():
            edits = _edits.find(self.by_name) if self.passes or self.in_backward else Edits()
            if edits.of_averages:
                self.reopen()
            while self.state != State.REDUCED:
                self.buckets.drop_an_outdated_plan()
                self.reduce(edits)
                edits = Edits()
        self.watch_the_swapped()
        self.end_the_step()
        for owner in self.owners():
            owner.synchronize()

    # ---- The reduction ----

    def reduce(self, edits: Edits | None) -> None:
        """`edits` is None inside backward(), after which this rank may run another pass."""
        answer = self.negotiate(edits)
        if answer and not answer[0].is_of_one_optimizer:
            gc.collect()  # the ranks may differ only in optimizers that the script has dropped
            answer = self.negotiate(edits)
        if answer is None:
            self.state = State.DEFERRED
            return
        outcome, last_bucket = answer
        head = outcome.head
        rows = dict(zip(self.by_name, outcome.rows))
        arrived = self.buckets.finish_what_was_sent(head, rows, last_bucket.places)
        all_final = head.final == head.ranks
        try:
            outcome.check()
            edited = {slot: row for slot, row in rows.items() if row.edited and not row.wanted}
            results = _edits.reconcile(edited, outcome, self.saw_averages, self.settings)
        except RuntimeError:
            self.watch_the_swapped()
            self.end_the_step()
            raise
        results |= self.buckets.fetch_averages(head, rows, arrived)
        # Each old gradient would keep a whole bucket alive. All ranks stop borrowing then, so that
        # all look for edits in the same way.
        may_borrow = not head.keeps_gradients
        for slot, result in results.items():
            self.receive(slot, result, rows[slot], may_borrow)
        self.has_reduced = True
        self.saw_averages = edits is None
        # Ranks that go on from backward() may clip, which one that is in step() has missed.
        is_complete = all_final or not (head.unfinished or head.final)
        self.state = State.REDUCED if is_complete else State.PROVISIONAL

    def negotiate(self, edits: Edits | None) -> tuple[Outcome, Buffer] | None:
        """None in a deadlock. Otherwise every rank is here now, and further waits are safe."""
        while True:
            self.negotiation = self.negotiation or self.start_negotiating(edits)
            handle, buffer = self.negotiation
            if edits is None and not _library.wait(handle, unless_deadlock=True):
                return None
            self.negotiation = None
            mpi_ops.synchronize(handle)
            outcome = _negotiation.unpack(buffer.header)
            if not outcome.head.stale and deadlocks() == self.deadlocks_seen:
                return outcome, buffer

    def start_negotiating(self, edits: Edits | None) -> tuple[int, Buffer]:
        plan = self.buckets.plan
        passes = self.settings.backward_passes_per_step
        unreached = any(s.passes < passes and s.parameter.requires_grad for s in self.by_name)
        twins = [other for other in self.others() if other.label == self.label and other.is_in_use]
        head = _negotiation.OfTheRank(
            ranks=1,
            planned=bool(plan.slots),
            stale=deadlocks() != self.deadlocks_seen,
            final=edits is not None,
            unfinished=unreached and edits is None,
            later=self.has_reduced,
            saw_averages=self.saw_averages,
            edited_early=bool(edits and edits.early)
            or _edits.happened_between_passes(self.by_name),
            keeps_gradients=any(slot.is_kept for slot in self.by_name),
            swapped=any(s.was_swapped and s.parameter.grad is not None for s in self.by_name),
        )
        compared = _negotiation.Compared(
            twins=sum(twin.serial < self.serial for twin in twins),
            averages=_edits.digest(self.by_name) if edits and self.saw_averages else 0,
        )
        self.deadlocks_seen = deadlocks()
        self.is_in_use = True
        rows = tuple(self.describe(slot, edits) for slot in self.by_name)
        buffer = plan.last.fill()
        buffer.header.copy_(_negotiation.pack(head, compared, rows, plan.last.device))
        return plan.last.start_sum(buffer), buffer

    def describe(self, slot: Slot, edits: Edits | None) -> OfAParameter:
        gradient = slot.parameter.grad
        present = gradient is not None
        sparse = present and gradient.is_sparse
        # A script may also set gradients by hand, and no hook sees that.
        by_hand = edits is not None and not (self.has_reduced and slot.averaged)
        thrown_away = slot.local is not None and not slot.local.matches(gradient)
        return OfAParameter(
            wanted=present and (slot.local is not None or by_hand),
            edited=edits is not None and self.has_reduced and slot in edits.of_averages,
            sent=slot.sent,
            bucket=slot.bucket if slot.sent else 0,
            spoiled=slot.spoiled or (slot.sent and thrown_away),
            dense=present and not sparse,
            sparse=sparse,
            sparse_dims=gradient.sparse_dim() if sparse else 0,
            arrival=slot.arrival,
            channels_last=_stamps.is_channels_last(slot.parameter),
        )

    def receive(
        self, slot: Slot, result: torch.Tensor | None, row: OfAParameter, may_borrow: bool
    ) -> None:
        if result is None:
            slot.parameter.grad = slot.averaged = None
            return
        if row.is_sparse and not result.is_sparse:
            result = result.to(slot.gradient_dtype or result.dtype).to_sparse(row.sparse_dim)
        slot.receive(result, may_borrow)
        if self.settings.op == mpi_ops.Sum:  # a further pass must not add to the sum on every rank
            self.watch_the_next_pass(slot)

    def watch_the_next_pass(self, slot: Slot) -> None:
        if not slot.parameter.requires_grad:
            return
        with torch.enable_grad():
            accumulator = torch.autograd.graph.get_gradient_edge(slot.parameter).node
        if accumulator is not slot.accumulator:  # a parameter gets a new one with a new type
            slot.accumulator = accumulator
            references = weakref.ref(self), weakref.ref(slot)
            accumulator.register_prehook(
                functools.partial(untraced(before_accumulating), *references)
            )
