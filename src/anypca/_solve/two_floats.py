"""Numbers that are held as the sum of two float32, for a device without float64.

They have about 48 bits (Dekker). Every product here is exact, so a compiler may fuse it with a sum.
"""

from __future__ import annotations

from typing import NamedTuple

from .._platform.backend import namespace
from .._platform.standard import Array
from .arithmetic import two_sum
from .products import SLICED_RUN, high_part, sliced


class TwoFloats(NamedTuple):
    high: Array
    low: Array  # This is what rounding cut from `high`.

    @classmethod
    def of(cls, x: Array) -> TwoFloats:
        return cls(x, 0 * x)

    def __add__(self, other: TwoFloats) -> TwoFloats:  # type: ignore[override]
        total, error = two_sum(self.high, other.high)
        return TwoFloats(*two_sum(total, error + (self.low + other.low)))

    def __sub__(self, other: TwoFloats) -> TwoFloats:
        return self + TwoFloats(-other.high, -other.low)

    def __mul__(self, factor: Array) -> TwoFloats:  # type: ignore[override]
        a, b = high_part(self.high), high_part(factor)
        rest_of_a, rest_of_b = self.high - a, factor - b
        across = TwoFloats(*two_sum(a * rest_of_b, rest_of_a * b))
        return TwoFloats(a * b, rest_of_a * rest_of_b + self.low * factor) + across


def square(rows: Array) -> tuple[TwoFloats, Array]:
    """Do as `square_in_slices` does, with no float64."""
    total, held = TwoFloats.of(rows[..., :0, :].mT @ rows[..., :0, :]), []
    for start in range(0, rows.shape[-2] or 1, SLICED_RUN):
        parts = sliced(rows[..., start : min(start + SLICED_RUN, rows.shape[-2]), :])
        for product in (a.mT @ b for a in parts for b in parts):
            total += TwoFloats.of(product)
        held.append(parts[0] + (parts[1] + parts[2]))
    return total, namespace(rows).concat(held, axis=-2)
