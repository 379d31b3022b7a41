"""Rows that are spread over the ranks of a torch.distributed group, and stay there.

Each rank reads its own rows as an ordinary source. Only sums over rows are exchanged,
so the traffic does not depend on the number of rows.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .._platform.backend import backend_of, widen
from .._platform.standard import Array, Shape
from .._solve.arithmetic import diagonal, power_of_two, two_sum
from .._solve.moments.moments import Moments, WeightSums, mean_epsilon
from .._solve.source import BlockHint, Source, T, add_in_place
from .base import BaseSource

_ERRORS = (ValueError, TypeError, RuntimeError)


class Ranks:
    """A process group whose collectives cannot hang when one rank raises.

    Before each exchange, the ranks tell each other whether they have failed. Within
    `raising_on_all_ranks`, a rank that has failed joins in just that step. So all
    raise, whichever exchange the others were about to make.
    """

    def __init__(self, group: Any, device: Any) -> None:
        self.torch, self.dist = sys.modules["torch"], sys.modules["torch.distributed"]
        self.group, self.device = group, device
        self.rank = self.dist.get_rank(group)
        self.size = self.dist.get_world_size(group)

    @contextmanager
    def raising_on_all_ranks(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not hasattr(error, "on_all_ranks"):
                self._exchange_status(error, finished=True)
            raise
        self._exchange_status(None, finished=True)

    def _exchange_status(self, error: Exception | None, *, finished: bool) -> None:
        """Raise on every rank if one has failed, or if only some have finished."""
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
        """Broadcast text from one rank, using only all-reduce."""
        own = list(text.encode()) if self.rank == origin else []
        length = int(self._reduced(self._tensor([len(own)]), "SUM"))
        content = self.torch.tensor(own or [0] * length, dtype=self.torch.uint8, device=self.device)
        return bytes(self._reduced(content, "MAX").tolist()).decode()

    def reduce(self, x: Any, operation: str = "SUM") -> Any:
        """Take the "SUM", "MIN" or "MAX" over all ranks, of a tensor or a list."""
        own = self._tensor(x) if isinstance(x, list) else x.clone().contiguous()
        self._exchange_status(None, finished=False)
        self._reduced(own, operation)
        return own.tolist() if isinstance(x, list) else own

    def first_text(self, text: str | None, preferred: bool) -> str | None:
        """Return the first preferred rank's text, or else the first text there is."""
        # The preferred ranks take the first `size` places in this order.
        place = self.rank if preferred else self.size + self.rank
        (first,) = self.reduce([math.inf if text is None else place], "MIN")
        if first == math.inf:
            return None
        return self._sent(text or "", int(first) % self.size)

    def before_and_after(self, count: int) -> tuple[int, int]:
        """Sum the counts of the earlier ranks, and those of the later ranks."""
        counts = self.reduce([count * (i == self.rank) for i in range(self.size)])
        return int(sum(counts[: self.rank])), int(sum(counts[self.rank + 1 :]))

    def weight_sums(self, own: WeightSums) -> WeightSums:
        (heaviest,) = self.reduce([own.heaviest], "MAX")
        (keeper,) = self.reduce([self.rank if own.heaviest == heaviest else -1], "MAX")
        sums = [own.others, own.other_squares]
        if self.rank != keeper:  # Only one rank keeps its heaviest row apart.
            share = own.heaviest / heaviest if heaviest else 0.0
            sums = [own.total, (own.heaviest + own.other_squares) * share]
        rows, others, squares = self.reduce([own.rows, *sums])
        return WeightSums(int(rows), heaviest, others, squares)

    def moments(self, own: Moments) -> Moments:
        """Merge all ranks' moments.

        Scatters about a common origin can simply be added.
        """
        xp = backend_of(own.mean).xp
        weight_sums = self.weight_sums(own.weight_sums)
        has_rows = own.weight_sums.rows > 0
        if weight_sums.rows == 0:
            return own
        flags = [own.unit is not None, own.scatter is not None, own.result_bits]
        has_units, has_scatter, bits = self.reduce(flags, "MAX")
        if has_units:
            unit = power_of_two(self.reduce(own.magnitudes(), "MAX"))
            own = own.in_units(unit) if has_rows else own._replace(unit=unit)
        share = own.weight_sums.total / weight_sums.total
        origin = self.reduce(share * own.mean)
        step = ((own.mean - origin) + own.mean_low) * has_rows
        if has_scatter:
            second = step.mT * step + (0.0 if own.scatter is None else own.scatter)
        else:
            second = step * step + own.squares
        sums = self.reduce(share * xp.concat([step, own.rounding_sensitivity, second], axis=0))
        offset, sensitivity, second = sums[:1], sums[1:2], sums[2:]
        second -= offset.mT * offset if has_scatter else offset * offset
        mean, mean_low = two_sum(origin, offset)
        squares = xp.abs(diagonal(second) if has_scatter else second)
        epsilon = self.reduce(own.epsilon * has_rows, "MAX")
        if bits == 64:
            epsilon = mean_epsilon(self.reduce(share * own.rounding_terms(epsilon)), epsilon)
        return Moments(
            weight_sums,
            int(bits),
            mean,
            mean_low,
            squares,
            sensitivity,
            epsilon,
            own.unit,
            second if has_scatter else None,
        )


def across_ranks(own: BaseSource) -> BaseSource:
    """Present the rows of all ranks to the solver as one source."""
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


@dataclass(eq=False, repr=False, kw_only=True)
class AcrossRanks(BaseSource):
    """The rows of all ranks, of which `storage` is this rank's source.

    Every rank gets the same result from a fold.
    """

    rows: int

    @property
    def shape(self) -> Shape:
        return (self.rows, self.storage.shape[-1])

    @property
    def in_memory(self) -> bool:
        return True

    @property
    def has_whole_columns(self) -> bool:
        return False

    def weight_sums(self) -> WeightSums:
        return self.ranks.weight_sums(self.storage.weight_sums())  # type: ignore[no-any-return]

    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> Any:
        """Fold this rank's rows, then do the same merge as a collective operation."""
        own: Any = self.storage.fold_slabs(kernel, merge, hint)
        if merge is add_in_place:
            return [self.ranks.reduce(widen(each)) for each in own]
        if isinstance(own, Moments):
            return self.ranks.moments(own)
        assert merge is self.backend.xp.maximum
        return self.ranks.reduce(own, "MAX")

    def map_slabs(self, function: Callable[[Source], Array]) -> Array:
        return self.storage.map_slabs(function)  # type: ignore[no-any-return]
