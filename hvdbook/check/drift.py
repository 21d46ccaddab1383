"""Follows one tensor on two ranks through their steps, and says why its copies differ."""

from __future__ import annotations

import enum
import math
import re
from typing import NamedTuple

from hvdbook.check.pairs import Pair, same_rates
from hvdbook.check.records import DIGEST, Digest, Step, Tensor

# Horovod gives all ranks the same bits, so copies usually stay bitwise equal. These tolerances
# allow for arithmetic whose order varies, such as sums on several threads.
OF_ITS_SIZE = 1e-5  # two copies differ if their distance exceeds this fraction of their norm,
OF_ITS_WAY = 1e-2  # or this fraction of how far training has moved them
OF_AN_UPDATE = 1e-3  # the relative tolerance for two gradients, or two updates
NOISE = 1e-12  # the rounding error of the digests themselves
WIDENING = 1.01  # of the distance between two copies. Weight decay only narrows it
FEWEST_RECURRENCES = 3  # fewer changes may be a reset, or the loading of a checkpoint
OF_BATCH_NORM = re.compile(r"(running|moving)_(mean|var)")


class Cause(enum.Enum):
    START = enum.auto()  # the copies differ at the start, and stay different
    LATE = enum.auto()  # the copies differ at the start, and become equal only after some steps
    STATE = enum.auto()  # the optimizer's state differs at the start
    OUTSIDE = enum.auto()  # the script changes the tensor between two steps
    RECURRING = enum.auto()  # each rank changes it in its own way, between one step and the next
    JOINED = enum.auto()  # one rank has missed updates while it waited in join()
    GRADIENTS = enum.auto()  # each rank applies its local gradients
    NOW_AND_THEN = enum.auto()  # local gradients, with the weights averaged from time to time
    SETTINGS = enum.auto()  # equal gradients and learning rates give unequal updates
    COPY = enum.auto()  # a teacher or an EMA has inherited a difference from the start
    BUFFER = enum.auto()  # no optimizer trains it, and it drifts
    STATISTICS = enum.auto()  # the same, for BatchNorm's
    NOT_FINITE = enum.auto()


class Drift(NamedTuple):
    cause: Cause
    name: str  # of the tensor
    pair: Pair
    step: Step  # in which the difference appears
    share: float  # the relative difference


class Moment(NamedTuple):
    """One tensor at one step. Each tuple has the first rank's digest, and the second's."""

    steps: tuple[Step, Step]
    before: tuple[Digest, Digest]
    after: tuple[Digest, Digest]
    gradients: tuple[Digest, Digest]

    @property
    def updates(self) -> tuple[Digest, Digest]:
        return minus(self.after[0], self.before[0]), minus(self.after[1], self.before[1])


def minus(one: Digest, other: Digest) -> Digest:
    return tuple(mine - theirs for mine, theirs in zip(one, other))


def difference(copies: tuple[Digest, Digest]) -> float:
    """The distance between the copies, relative to the larger norm."""
    size = max(math.hypot(*copy) for copy in copies)
    return math.dist(*copies) / size if size else 0


def are_apart(copies: tuple[Digest, Digest], origin: Digest) -> bool:
    share = difference(copies)
    way = math.dist(copies[0], origin)
    return share > OF_ITS_SIZE or (share > NOISE and math.dist(*copies) > OF_ITS_WAY * way)


def moments_of(key: str, pair: Pair) -> list[Moment]:
    moments = []
    for one, other in pair.steps:
        if key not in one.layout.places or key not in other.layout.places:
            continue
        before = one.digest(one.before, key), other.digest(other.before, key)
        after = before
        gradients: tuple[Digest, Digest] = (), ()
        if is_trained(key, one) and is_trained(key, other):
            after = one.digest(one.after, key), other.digest(other.after, key)
            gradients = one.digest(one.gradients, key), other.digest(other.gradients, key)
        moments.append(Moment((one, other), before, after, gradients))
    return moments


def is_trained(key: str, step: Step) -> bool:
    return step.layout.tensors[step.layout.places[key]].is_trained


def state_starts_apart(pair: Pair) -> bool:
    """Compares before the first step and also after it, when TensorFlow scripts broadcast."""
    states = [(one.state, other.state) for one, other in pair.steps[:2]]
    if len(states) < 2 or not all(one and other for one, other in states):
        return False
    digests = [(DIGEST.unpack(one), DIGEST.unpack(other)) for one, other in states]
    return all(difference(copies) > NOISE for copies in digests)


class History:
    def __init__(self, tensor: Tensor, pair: Pair) -> None:
        self.tensor = tensor
        self.pair = pair
        self.moments = moments_of(tensor.key, pair)
        self.origin = self.moments[0].before[0] if self.moments else ()
        self.apart = [are_apart(moment.before, self.origin) for moment in self.moments]

    def drift(self, cause: Cause, moment: Moment, copies: tuple[Digest, Digest]) -> Drift:
        return Drift(cause, self.tensor.name, self.pair, moment.steps[0], difference(copies))

    @property
    def changes(self) -> bool:
        return any(moment.before != self.moments[0].before for moment in self.moments)

    @property
    def is_changed_apart_repeatedly(self) -> bool:
        """Whether something other than the optimizer keeps moving the copies further apart."""
        count = 0
        for earlier, moment in zip(self.moments, self.moments[1:]):
            has_widened = math.dist(*moment.before) > WIDENING * math.dist(*earlier.after)
            count += has_widened and are_apart(moment.before, self.origin)
        return self.tensor.is_trained and count >= FEWEST_RECURRENCES

    def drifts(self) -> list[Drift]:
        if len(self.moments) < 2:
            return []
        if not self.tensor.is_trained:
            return self.of_an_untrained_tensor()
        unaveraged = self.of_its_updates()
        found = self.of_its_start() + unaveraged + self.of_its_values()
        return found if unaveraged else found + self.of_its_parting()

    def of_an_untrained_tensor(self) -> list[Drift]:
        """A frozen weight, or a buffer such as BatchNorm's statistics."""
        first, last = self.moments[0], self.moments[-1]
        if not self.changes:
            return [] if self.tensor.is_spare else self.of_its_start()
        if OF_BATCH_NORM.search(self.tensor.name):
            return [self.drift(Cause.STATISTICS, last, last.before)] if self.apart[-1] else []
        # A copy that is never called may be set only later, as in stochastic weight averaging.
        lasts = all(self.apart if self.tensor.is_spare else self.apart[:2])
        if lasts and self.only_narrows:
            return [self.drift(Cause.COPY, first, first.before)]
        if self.apart[-1] and not self.tensor.is_spare:
            return [self.drift(Cause.BUFFER, last, last.before)]
        return []

    @property
    def only_narrows(self) -> bool:
        """Whether the copies' difference keeps its direction, and never grows."""
        gaps = [minus(*moment.before) for moment in self.moments]
        floor = OF_ITS_SIZE * math.hypot(*self.origin)  # below it, rounding decides
        for earlier, gap in zip(gaps, gaps[1:]):
            shrinking = math.hypot(*gap) / (math.hypot(*earlier) or 1)
            expected = [shrinking * each for each in earlier]
            is_turning = math.dist(gap, expected) > OF_ITS_WAY * math.hypot(*gap)
            if math.hypot(*gap) > 100 * floor and (shrinking > WIDENING or is_turning):
                return False
        return math.hypot(*gaps[0]) > 100 * floor

    def of_its_start(self) -> list[Drift]:
        first = self.moments[0]
        if all(self.apart):
            return [self.drift(Cause.START, first, first.before)]
        if self.apart[0] and self.apart[1]:  # a broadcast right after the first step is fine
            equal_at = self.moments[self.apart.index(False)]
            return [self.drift(Cause.LATE, equal_at, first.before)]
        return []

    def of_its_values(self) -> list[Drift]:
        if not all(map(math.isfinite, self.origin)):  # not finite from the start, so intended
            return []
        for moment in self.moments:
            if not all(math.isfinite(sum(copy)) for copy in moment.after):
                return [self.drift(Cause.NOT_FINITE, moment, moment.before)]
        return []

    def of_its_updates(self) -> list[Drift]:
        """Updates may differ where the weights are combined afterwards, as Adasum does it."""
        lone = []
        combined = []
        for moment, following in zip(self.moments, [*self.moments[1:], None]):
            if difference(moment.gradients) <= OF_AN_UPDATE:
                continue
            if not difference(moment.updates) > OF_AN_UPDATE:
                continue
            if following is None:
                break
            is_made_equal = not are_apart(following.before, self.origin)
            if is_made_equal and following.before[0] not in moment.after:
                combined.append(moment)
            elif not (is_made_equal and moment is self.moments[0]):
                lone.append(moment)
        if not lone:
            return []
        cause = Cause.NOW_AND_THEN if combined else Cause.GRADIENTS
        return [self.drift(cause, lone[0], lone[0].updates)]

    def of_its_parting(self) -> list[Drift]:
        """For copies that were once equal and had the same gradients, but end up different."""
        if all(self.apart) or not all(self.apart[-2:]):
            return []
        parted_at = len(self.apart) - self.apart[::-1].index(False)
        earlier, moment = self.moments[parted_at - 1 : parted_at + 1]
        if self.pair.first.joins and self.pair.has_unequal_steps:
            return [self.drift(Cause.JOINED, moment, moment.before)]
        if state_starts_apart(self.pair):
            return [self.drift(Cause.STATE, moment, moment.before)]
        if not all(same_rates(*each.steps) for each in self.moments[: parted_at + 1]):
            return []  # a side effect of learning-rate-differs
        if are_apart(earlier.after, self.origin):
            return [self.drift(Cause.SETTINGS, earlier, earlier.updates)]
        return [self.drift(Cause.OUTSIDE, moment, moment.before)]
