"""Running EM to its fixed point, with Varadhan and Roland's (2008) SQUAREM.

Near the end, each step of EM is a share `rate` of the one before, and the rate is close
to 1 where the data says little. The distance that remains is then the step times the
slowness, 1 / (1 - rate). That is what must be small, and it is also how far to leap.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from ..._platform.backend import namespace
from ..._platform.host import values
from ..._platform.standard import Array

MOST_ROUNDS = 2000

# A leap costs a round to recover from, so it must be worth more than two.
SHORTEST_LEAP = 2.0

# The longest leap allowed starts here, and grows by this factor each time it is taken.
LEAP_GROWTH = 4.0

# A leap stirs up fast modes, which hide the slowest one for a few rounds. So the
# slowness is the largest of this many measurements, up to a limit that leaves the steps
# above rounding.
REMEMBERED, MOST_SLOWNESS = 8, 1e4


class Estimate(Protocol):
    def coordinates(self) -> Array:
        """A row of numbers, any values of which stand for a valid estimate."""

    def moved_to(self, coordinates: Array) -> Self: ...
    def distance_to(self, other: Self) -> Array:
        """Shape (1, 1), in what the user gets and as a multiple of the tolerance."""


E = TypeVar("E", bound=Estimate)


def fixed_point(em_step: Callable[[E], E], start: E, least_slowness: float) -> E:
    """`least_slowness` is for a slow mode that the steps so far may not have shown."""
    latest = em_step(start)
    path, longest_leap = [latest.coordinates()], LEAP_GROWTH
    slowness: deque[float] = deque(maxlen=REMEMBERED)
    for _ in range(MOST_ROUNDS):
        earlier, latest = latest, em_step(latest)
        path = [*path[-2:], latest.coordinates()]
        if len(path) < 3:
            continue
        step, bend = path[1] - path[0], path[2] - 2 * path[1] + path[0]
        sizes = [step @ step.mT, bend @ bend.mT, latest.distance_to(earlier)]
        squared_step, squared_bend, distance = values(
            namespace(step).concat(sizes, axis=-1)
        )
        if not math.isfinite(distance):
            break
        slowness.append(math.sqrt(squared_step / squared_bend) if squared_bend else 1.0)
        if distance * min(max(least_slowness, *slowness), MOST_SLOWNESS) < 1:
            return latest
        if (leap := min(slowness[-1], longest_leap)) > SHORTEST_LEAP:
            longest_leap *= LEAP_GROWTH if leap == longest_leap else 1
            landing = path[0] + 2 * leap * step + leap**2 * bend
            latest = em_step(latest.moved_to(landing))
            path = [latest.coordinates()]
    raise ValueError(
        f'missing="impute" did not converge in {MOST_ROUNDS:,} rounds: the values that '
        "are there say too little about the missing ones. Drop the emptiest rows and "
        "columns, or ask for fewer components."
    )
