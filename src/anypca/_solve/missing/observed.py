"""What the cells that are there say of each column."""

from __future__ import annotations

from typing import NamedTuple

from ..._platform.backend import cast, namespace
from ..._platform.standard import Array
from ..arithmetic import divide, power_of_two, root, two_sum
from ..measure import column_sizes
from ..moments import Moments
from ..source import ROWS, Block, Cut, Source, total
from ..weights import Mass


class Observed(NamedTuple):
    """EM works on columns in which the observed cells have mean 0 and variance 1."""

    mass: Mass
    unit: Array
    mean: Array  # in those units
    spread: Array
    counts: Array  # of observed cells, with weights counted in rows

    @classmethod
    def of(cls, source: Source) -> Observed:
        backend, unit = source.backend, power_of_two(column_sizes(source, holes=True))
        mass = source.mass()
        columns = cls(mass, unit, 0 * unit, unit**0, 0 * unit)

        def sums(block: Block) -> list[Array]:
            cells, seen, weights = columns.read(block)
            return [weights.mT @ terms for terms in (seen, cells, cells * cells)]

        for _ in range(2):  # the second pass is about the mean
            counts, first, second = total(
                source, sums, Cut(ROWS, backend.wide, dense_width=source.shape[-1])
            )
            offset = divide(first, counts)
            columns = columns._replace(mean=columns.mean + offset, counts=counts)
        return columns._replace(spread=root(divide(second, counts) - offset * offset))

    @property
    def rows(self) -> float:
        return float(self.mass.freedom) + 1

    @property
    def share_seen(self) -> float:
        return float(namespace(self.counts).mean(self.counts)) / self.rows

    def read(self, block: Block) -> tuple[Array, Array, Array]:
        """The cells with 0 in the holes, 1 where they are seen, and the weights."""
        cells = divide(block.shifted(self.mean, self.unit), block.own(self.spread))
        xp = namespace(cells)
        seen = xp.isfinite(cells)
        weights = xp.ones_like(cells[:, :1])
        if block.weights is not None:
            weights = block.weights / self.mass.row_weight
        return xp.where(seen, cells, 0.0), cast(seen, cells.dtype), weights

    def moments(self, source: Source, mean: Array, squares: Array) -> Moments:
        """Estimates for these columns, as moments of the source's own."""
        bits = 8 * source.backend.itemsize(source.dtype)
        mean, low = two_sum(self.mean, mean * self.spread)
        squares = squares * self.spread**2
        return Moments(
            self.mass,
            bits,
            mean,
            low,
            squares,
            0 * squares,
            source.epsilons(),
            self.unit,
        )
