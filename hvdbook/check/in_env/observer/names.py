"""Keys by which the ranks' optimizers, models and tensors are matched with each other."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from hvdbook.check.in_env.observer.recorder import Tensor

Named = tuple[Any, str]  # a framework's tensor, and its name


class Names:
    """Keys use kind, shapes and order. Names are unreliable: they count all layers ever built."""

    def __init__(self) -> None:
        self.keys: dict[int, str] = {}
        self.counts: Counter[str] = Counter()

    def remember(self, thing: Any, key: str) -> str:
        if id(thing) not in self.keys:
            self.keys[id(thing)] = key
            weakref.finalize(thing, self.keys.pop, id(thing), None)
        return self.keys[id(thing)]

    def key_of(self, owner: Any, tensors: Iterable[Any]) -> str:
        """For an optimizer or a model."""
        if id(owner) in self.keys:
            return self.keys[id(owner)]
        family = f"{type(owner).__name__}-{len(list(tensors))}"
        self.counts[family] += 1
        return self.remember(owner, f"{family}-{self.counts[family]}")

    def lay_out(
        self,
        optimizer: str,
        trained: list[Named],
        models: dict[str, list[Named]],
        spares: dict[str, list[Named]] | None = None,
    ) -> tuple[list[Tensor], list[Any]]:
        """What a step reports on, and the same as the framework's tensors. Each comes once."""
        spares = spares or {}
        entries: dict[int, Tensor] = {}
        tensors: dict[int, Any] = {}
        for owner, its_tensors in {optimizer: trained, **models, **spares}.items():
            for place, (tensor, name) in enumerate(its_tensors):
                if id(tensor) in entries:
                    continue
                # With the shape: the unequal shards of a table, say, are not meant to be equal.
                key = self.remember(tensor, f"{owner}/{place}{tuple(tensor.shape)}")
                entries[id(tensor)] = Tensor(key, name, owner == optimizer, owner in spares)
                tensors[id(tensor)] = tensor
        return list(entries.values()), list(tensors.values())


def members_of(optimizer: Any) -> list[int] | None:
    """The ranks that a DistributedOptimizer averages over, unless that is all of them."""
    attributes = vars(optimizer)
    process_set = attributes.get("process_set") or attributes.get("_process_set")
    return list(process_set.ranks) if process_set and process_set.process_set_id else None


def algorithm_of(optimizer: Any) -> str:
    """Such as SGD, whatever Horovod has put around it."""
    classes = type(optimizer).__mro__
    return next(each.__name__ for each in classes if not each.__module__.startswith("horovod"))


def settings_of(optimizer: Any) -> dict[str, float]:
    """Those that a port keeps as they are, whatever the number of ranks."""
    groups = getattr(optimizer, "param_groups", None) or [vars(optimizer)]
    found: dict[str, float] = {}
    for name in ("momentum", "weight_decay", "wd"):
        values = [group.get(name) for group in groups]
        found[name] = max((each for each in values if isinstance(each, (int, float))), default=0)
    return found
