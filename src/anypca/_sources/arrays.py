"""Arrays in memory, as an input."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .._solve.blocks import DenseSource
from .._solve.source import BlockHint
from .base import AxisRoles, BaseSource
from .values import rearranged


@dataclass(eq=False, repr=False)
class ArraySource(DenseSource, BaseSource):
    def flattened(self, axes: AxisRoles) -> BaseSource:
        shape = axes.flat_shape(self.shape)
        return replace(self, storage=rearranged(self.storage, axes.order, shape))


@dataclass(eq=False, repr=False)
class MappedSource(ArraySource):
    """A memmap.

    Few and small blocks keep its memory low, however many cores there are.
    """

    max_workers: int = 2

    def _step(self, hint: BlockHint) -> int:
        min_lines = min(hint.min_lines, self.shape[hint.axis] // 64)
        return super()._step(hint._replace(min_lines=min_lines))
