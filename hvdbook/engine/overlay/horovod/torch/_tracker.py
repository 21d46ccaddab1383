"""Which optimizer averages which parameter."""

from __future__ import annotations

import abc
import itertools
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from horovod.torch._slot import Slot

living: weakref.WeakSet[Tracker] = weakref.WeakSet()
serials = itertools.count()


def take_over(parameters: Iterable[torch.Tensor], owner: Tracker | None) -> None:
    """A parameter is averaged once, by the newest optimizer that holds it."""
    taken = set(parameters)
    for earlier in list(living):
        given_up = taken & {*earlier.slots, *earlier.new_owners}
        if given_up and earlier is not owner:
            earlier.new_owners.update(dict.fromkeys(given_up, owner))
            earlier.track({slot.parameter: slot.name for slot in earlier.slots.values()})


class Tracker(abc.ABC):
    """The part of a reducer that keeps a slot, with a hook, for each of its parameters."""

    def __init__(self) -> None:
        self.serial = next(serials)
        self.slots: dict[torch.Tensor, Slot] = {}
        self.by_name: list[Slot] = []  # the order that all ranks share
        self.names: set[str] = set()
        self.new_owners: dict[torch.Tensor, Tracker | None] = {}
        self.label = ""  # the name of its negotiation
        self.is_in_use = True  # a copy, as from a checkpoint, is not until it has negotiated
        living.add(self)

    def __del__(self) -> None:
        for slot in self.slots.values():
            slot.stop_watching()

    @abc.abstractmethod
    def watch(self, slot: Slot) -> Slot: ...

    @abc.abstractmethod
    def on_other_parameters(self) -> None: ...

    def track(self, names: dict[torch.Tensor, str]) -> None:
        """Follow these parameters from now on, but for those that a newer optimizer has taken."""
        ours = [parameter for parameter in names if parameter not in self.new_owners]
        if list(map(id, ours)) == list(map(id, self.slots)):
            return
        take_over([parameter for parameter in ours if parameter not in self.slots], self)
        earlier, self.slots = self.slots, {}
        for parameter in ours:
            slot = earlier.pop(parameter, None) or self.watch(Slot(parameter, names[parameter]))
            self.slots[parameter] = slot
        for slot in earlier.values():
            slot.stop_watching()
        self.by_name = sorted(self.slots.values(), key=lambda slot: slot.name)
        self.names = {slot.name for slot in self.by_name}
        outline = [(slot.name, tuple(slot.parameter.shape)) for slot in self.by_name]
        self.label = f"gradients.{zlib.crc32(repr(outline).encode()):08x}"
        self.on_other_parameters()

    def watch_the_swapped(self) -> None:
        for slot in self.slots.values():
            if slot.was_swapped:
                self.watch(slot)

    def others(self) -> list[Tracker]:
        return [other for other in list(living) if other is not self and other.slots]

    def has_its_own_names(self) -> bool:
        """Two collectives of one name cannot be under way together."""
        return all(self.names.isdisjoint(other.names) for other in self.others())

    def owners(self) -> list[Any]:
        """Those that have taken over parameters from this one."""
        return sorted(set(filter(None, self.new_owners.values())), key=lambda each: each.serial)
