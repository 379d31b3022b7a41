"""Rows that several ranks hold at once, which a merge must count only once.

A model of a DTensor, or from `all_reduce`, keeps such rows as parts of their own, beside one part
for the rows that only this rank has seen.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from .._platform.host import to_host
from .._solve.moments.moments import Moments
from .decay import MAX_HALVINGS

LEAST_DECAY = 2.0**-MAX_HALVINGS


class Part(NamedTuple):
    moments: Moments
    # Shared parts with the same name hold the same rows. A rank's own part has none.
    name: str | None = None
    # If the rows came as DTensors, these ranks saw them. Their next DTensor joins this part.
    mesh: tuple[int, ...] | None = None
    # Under `half_life`, later rows have multiplied this part's weights by this.
    decay: float = 1.0
    holders: int = 1  # The decay is the mean over this many merged models.

    def decayed(self) -> Moments:
        if self.decay == 1:
            return self.moments
        return self.moments._replace(weight_sums=self.moments.weight_sums.times(self.decay))


Parts = tuple[Part, ...]


def shared_part(moments: Moments, mesh: tuple[int, ...] | None = None) -> Part:
    """Name moments by their content. One row of the scatter stands for the rest."""
    assert moments.scatter is not None
    arrays = (moments.mean, moments.squares, moments.scatter[:1, :])
    content = repr(moments.weight_sums).encode() + b"".join(to_host(x).tobytes() for x in arrays)
    return Part(moments, _digest(content), mesh)


def _digest(content: bytes) -> str:
    import hashlib  # This module is slow to import.

    return hashlib.sha256(content).hexdigest()


def total(parts: Parts) -> Moments:
    return reduce(Moments.merge, (part.decayed() for part in parts))


def merged(parts: Iterable[Part]) -> Parts:
    """Add up the parts of several models. A shared part counts once, at its mean decay."""
    found: dict[str | None, Part] = {}
    for part in parts:
        if (same := found.get(part.name)) is None:
            found[part.name] = part
        elif part.name is None:
            found[None] = Part(total((same, part)))
        else:
            holders = same.holders + part.holders
            decay = (same.decay * same.holders + part.decay * part.holders) / holders
            found[part.name] = same._replace(decay=decay, holders=holders)
    return tuple(found.values())


def followed_by(parts: Parts, batch: Part, decay: float) -> Parts:
    """Decay a stream's parts, and add a batch to the last one that came from the same ranks."""
    # A weight must stay positive, so that its row is still counted.
    earlier = [x._replace(decay=max(x.decay * decay, LEAST_DECAY), holders=1) for x in parts]
    for index, part in reversed(list(enumerate(earlier))):
        if (part.name is None, part.mesh) == (batch.name is None, batch.mesh):
            # The name ignores the decay, which each rank's own rows make a little different.
            name = batch.name and _digest(f"{part.name}{batch.name}".encode())
            earlier[index] = Part(total((part, batch)), name, batch.mesh)
            return tuple(earlier)
    return (*earlier, batch)
