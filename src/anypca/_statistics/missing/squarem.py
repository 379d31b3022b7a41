"""Running EM to its fixed point, with Varadhan and Roland's (2008) SQUAREM.

Near the end, each step of EM is `rate` times the one before, and the rate is close to 1
where the data says little. The distance that remains is then the last step times

    slowness = 1 / (1 - rate)

and EM stops when that distance is small.

From three iterates, with first difference r and second difference v, SQUAREM estimates
the slowness as α = ‖r‖ / ‖v‖, and extrapolates to x₀ + 2α r + α² v.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from ..._platform.backend import namespace
from ..._platform.host import read_scalars
from ..._platform.standard import Array

MAX_ROUNDS, MAX_NAMED = 2000, 5

# An extrapolation takes one round to recover from, so it must save more than two.
MIN_STEP_LENGTH = 2.0

# The limit on α starts here, and grows by this factor each time that it is reached.
STEP_GROWTH = 4.0

# An extrapolation excites fast modes, which hide the slowest one for a few rounds. So
# the slowness is the largest of this many measurements. It is capped so that the steps
# needed to stop stay above rounding error.
REMEMBERED, MAX_SLOWNESS = 8, 1e4


class Estimate(Protocol):
    """What SQUAREM needs of the parameters that EM updates."""

    def coordinates(self) -> Array:
        """Return the parameters as one row. Any such row must give a valid estimate."""

    def moved_to(self, coordinates: Array) -> Self: ...
    def distance_to(self, other: Self) -> Array:
        """Return the change in what the user gets, in tolerances, with shape (1, 1)."""

    def changes_by_column(self, other: Self) -> Array:
        """Return how much each column's parameters differ, as a row."""


E = TypeVar("E", bound=Estimate)


def fixed_point(
    em_step: Callable[[E], E], start: E, min_slowness: float, describe: Callable[[int], str]
) -> E:
    """Iterate to convergence, or raise an error that names the columns that still move.

    `min_slowness` allows for a slow mode that the steps so far may not have shown.
    """
    latest = em_step(start)
    path, max_step_length = [latest.coordinates()], STEP_GROWTH
    slowness: deque[float] = deque(maxlen=REMEMBERED)
    for _ in range(MAX_ROUNDS):
        earlier, latest = latest, em_step(latest)
        path = [*path[-2:], latest.coordinates()]
        if len(path) < 3:
            continue
        step, curvature = path[1] - path[0], path[2] - 2 * path[1] + path[0]
        sizes = [step @ step.mT, curvature @ curvature.mT, latest.distance_to(earlier)]
        squared_step, squared_curvature, distance = read_scalars(
            namespace(step).concat(sizes, axis=-1)
        )
        if not math.isfinite(distance):
            break
        slowness.append(math.sqrt(squared_step / squared_curvature) if squared_curvature else 1.0)
        if distance * min(max(min_slowness, *slowness), MAX_SLOWNESS) < 1:
            return latest
        if (step_length := min(slowness[-1], max_step_length)) > MIN_STEP_LENGTH:
            max_step_length *= STEP_GROWTH if step_length == max_step_length else 1
            extrapolated = path[0] + 2 * step_length * step + step_length**2 * curvature
            latest = em_step(latest.moved_to(extrapolated))
            path = [latest.coordinates()]
    changes = read_scalars(em_step(latest).changes_by_column(latest))
    moving = sorted(range(len(changes)), key=changes.__getitem__, reverse=True)[:MAX_NAMED]
    named = [describe(j) for j in moving if not changes[j] < changes[moving[0]] / 3]
    raise ValueError(
        f'missing="impute" did not converge in {MAX_ROUNDS:,} rounds: the values that are there '
        f"say too little about the missing ones, most of all in {', '.join(named)}. Drop those "
        "columns or the emptiest rows, or ask for fewer components."
    )
