"""Rows that lie on the ranks of a torch.distributed group, and stay there.

Each rank reads its own as an ordinary source. Only sums over rows are exchanged, as
tensors, and the amount does not depend on the number of rows.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .._platform.backend import backend_of, widen
from .._platform.standard import Array, Shape
from .._solve.arithmetic import diagonal, power_of_two, two_sum
from .._solve.moments import Moments
from .._solve.source import Cut, Source, T, added
from .._solve.weights import Mass
from .base import BaseSource

_ERRORS = (ValueError, TypeError, RuntimeError)


class Ranks:
    """A process group. Within `together`, an error on one rank is raised on all.

    Before each exchange the ranks tell each other whether they have failed. One that
    has joins in only that, so it does not matter which exchange the others are at.
    """

    def __init__(self, group: Any, device: Any) -> None:
        self.torch, self.dist = sys.modules["torch"], sys.modules["torch.distributed"]
        self.group, self.device = group, device
        self.rank, self.size = (
            self.dist.get_rank(group),
            self.dist.get_world_size(group),
        )

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not hasattr(error, "on_all_ranks"):
                self._check_in(error, finished=True)
            raise
        self._check_in(None, finished=True)

    def _check_in(self, error: Exception | None, *, finished: bool) -> None:
        failed = self.size - self.rank if error else 0
        flags = self._tensor([failed, finished, not finished])
        failed, some_finished, some_go_on = self._reduced(flags, "MAX").tolist()
        if failed:
            kind = next((i for i, x in enumerate(_ERRORS) if isinstance(error, x)), 2)
            text = self._sent(f"{kind}{error}", origin := self.size - int(failed))
            shared = error or _ERRORS[int(text[0])](f"On rank {origin}: {text[1:]}")
        elif some_finished and some_go_on:
            shared = RuntimeError(
                "The ranks took different steps. They need the same parameters, "
                "settings of torch and kind of device."
            )
        else:
            return
        vars(shared)["on_all_ranks"] = True
        raise shared

    def _tensor(self, numbers: Any) -> Any:
        return self.torch.tensor(numbers, dtype=self.torch.float64, device=self.device)

    def _reduced(self, x: Any, operation: str) -> Any:
        self.dist.all_reduce(x, getattr(self.dist.ReduceOp, operation), self.group)
        return x

    def _sent(self, text: str, origin: int) -> str:
        own = list(text.encode()) if self.rank == origin else []
        length = int(self._reduced(self._tensor([len(own)]), "SUM"))
        content = self.torch.tensor(
            own or [0] * length, dtype=self.torch.uint8, device=self.device
        )
        return bytes(self._reduced(content, "MAX").tolist()).decode()

    def reduce(self, x: Any, operation: str = "SUM") -> Any:
        """The "SUM" or "MAX" over all ranks, of a tensor or a list of numbers."""
        own = self._tensor(x) if isinstance(x, list) else x.clone().contiguous()
        self._check_in(None, finished=False)
        self._reduced(own, operation)
        return own.tolist() if isinstance(x, list) else own

    def first_text(self, text: str | None) -> str | None:
        """That of the first rank that has one."""
        (first,) = self.reduce([0 if text is None else self.size - self.rank], "MAX")
        return self._sent(text or "", self.size - int(first)) if first else None

    def before_and_after(self, count: int) -> tuple[int, int]:
        """The sums of the earlier and of the later ranks' counts."""
        counts = self.reduce([count * (i == self.rank) for i in range(self.size)])
        return int(sum(counts[: self.rank])), int(sum(counts[self.rank + 1 :]))

    def mass(self, own: Mass) -> Mass:
        (heaviest,) = self.reduce([own.heaviest], "MAX")
        (keeper,) = self.reduce([self.rank if own.heaviest == heaviest else -1], "MAX")
        sums = [own.others, own.other_squares]
        if self.rank != keeper:  # Only one row of all is kept apart.
            share = own.heaviest / heaviest if heaviest else 0.0
            sums = [own.total, (own.heaviest + own.other_squares) * share]
        rows, others, squares = self.reduce([own.rows, *sums])
        return Mass(int(rows), heaviest, others, squares)

    def moments(self, own: Moments) -> Moments:
        """Find the common mean first, so that the scatters can simply be added."""
        xp, mass, has_rows = (
            backend_of(own.mean).xp,
            self.mass(own.mass),
            own.mass.rows > 0,
        )
        if mass.rows == 0:
            return own
        flags = [own.unit is not None, own.scatter is not None, own.result_bits]
        has_units, has_scatter, bits = self.reduce(flags, "MAX")
        if has_units:
            unit = power_of_two(self.reduce(own.sizes(), "MAX"))
            own = own.in_units(unit) if has_rows else own._replace(unit=unit)
        share = own.mass.total / mass.total
        origin = self.reduce(share * own.mean)
        step = ((own.mean - origin) + own.mean_low) * has_rows
        if has_scatter:
            second = step.mT * step + (0.0 if own.scatter is None else own.scatter)
        else:
            second = step * step + own.squares
        sums = self.reduce(
            share * xp.concat([step, own.coarse_squares, second], axis=0)
        )
        offset, coarse, second = sums[:1], sums[1:2], sums[2:]
        second -= offset.mT * offset if has_scatter else offset * offset
        mean, mean_low = two_sum(origin, offset)
        squares = xp.abs(diagonal(second) if has_scatter else second)
        epsilon = self.reduce(own.epsilon * has_rows, "MAX")
        return Moments(
            mass,
            int(bits),
            mean,
            mean_low,
            squares,
            coarse,
            epsilon,
            own.unit,
            second if has_scatter else None,
        )


def across_ranks(own: BaseSource) -> BaseSource:
    """The rows of all ranks as one source, for the solver."""
    (rows,) = own.ranks.reduce([own.shape[0]])
    return AcrossRanks(
        own,
        own.dtype,
        own.backend,
        own.stored_epsilons,
        describe=own.describe,
        ranks=own.ranks,
        rows=int(rows),
    )


@dataclass(eq=False, kw_only=True)
class AcrossRanks(BaseSource):
    """`cells` is this rank's source. Every rank gets the same result from a fold."""

    rows: int

    @property
    def shape(self) -> Shape:
        return (self.rows, self.cells.shape[-1])

    @property
    def in_memory(self) -> bool:
        return True

    @property
    def gives_columns(self) -> bool:
        return False

    def mass(self) -> Mass:
        return self.ranks.mass(self.cells.mass())  # type: ignore[no-any-return]

    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> Any:
        own: Any = self.cells.fold_parts(kernel, merge, cut)
        if merge is added:
            return [self.ranks.reduce(widen(each)) for each in own]
        if isinstance(own, Moments):
            return self.ranks.moments(own)
        assert merge is self.backend.xp.maximum
        return self.ranks.reduce(own, "MAX")

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        return self.cells.map_parts(function)  # type: ignore[no-any-return]
