"""Where the rows of a DTensor lie, for its weights and for its results."""

from __future__ import annotations

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from .._platform.backend import is_tensor
from .._sources import unsupported

if TYPE_CHECKING:
    from .._sources.ranks import Ranks


def is_dtensor(given: object) -> bool:
    # Its module has moved between releases of torch.
    return type(given).__name__ == "DTensor" and is_tensor(given)


class Placement(NamedTuple):
    tensor: Any
    ranks: Ranks | None  # None if every rank has all the rows

    @classmethod
    def of(cls, X: Any) -> Placement:
        from .._sources.ranks import Ranks

        split = [i for i, each in enumerate(X.placements) if not each.is_replicate()]
        if len(split) > 1 or not all(X.placements[i].is_shard(0) for i in split):
            raise unsupported.PLACEMENT.error(f"X has placements {X.placements}.")
        group = X.device_mesh.get_group(split[0]) if split else None
        return cls(X, Ranks(group, X.to_local().device) if split else None)

    def own_part(self, given: Any, name: str) -> Any:
        """Of an argument that has an entry for each row of the whole."""
        if is_dtensor(given) and given.placements == self.tensor.placements:
            return given.to_local()
        given = given.full_tensor() if is_dtensor(given) else given
        if self.ranks is None:
            return given
        own = self.tensor.to_local().shape[0]
        before, after = self.ranks.before_and_after(own)
        if not getattr(given, "ndim", isinstance(given, list | tuple)):
            return given
        if len(given) != before + own + after:
            raise ValueError(
                f"{name} has {len(given)} entries, and X has {before + own + after} "
                "rows on all ranks. Pass all of them, or a DTensor placed as X is."
            )
        return given[before : before + own]

    def wrap(self, result: Any) -> Any:
        X = self.tensor
        shape = result.shape if self.ranks is None else (X.shape[0], *result.shape[1:])
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        size = sys.modules["torch"].Size(shape)
        return type(X).from_local(
            result.contiguous(), X.device_mesh, X.placements, shape=size, stride=strides
        )


def together(X: Any) -> AbstractContextManager[None]:
    """Within it, an error on one of a DTensor's ranks is raised on all."""
    ranks = Placement.of(X).ranks if is_dtensor(X) else None
    return nullcontext() if ranks is None else ranks.together()
