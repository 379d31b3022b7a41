"""A JAX array whose rows are sharded over devices. Each shard is read where it lies."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._platform import threads
from .._platform.ambient import computing_on
from .._platform.backend import NUMPY, backend_of
from .._platform.host import host_float64, to_host
from .._platform.standard import Array, Shape
from .._solve.source import ROWS, Cut, Source, T
from .base import Axes
from .slabs import SlabSource
from .values import FLOAT32, float_type_on, rearranged


def shard_source(given: Any) -> ShardSource:
    backend = backend_of(given)
    return ShardSource(given, float_type_on(backend, given.dtype, "X"), backend)


def uncommitted(tree: Any) -> Any:
    """The arrays in a form that JAX moves to whichever device uses them."""
    jax = sys.modules["jax"]
    return jax.tree.map(
        lambda x: jax.numpy.asarray(np.asarray(x)) if isinstance(x, jax.Array) else x,
        tree,
    )


@dataclass(eq=False)
class ShardSource(SlabSource):
    axes: Axes | None = None  # of which the first counts rows

    @property
    def shape(self) -> Shape:
        return (
            self.cells.shape
            if self.axes is None
            else self.axes.flat_shape(self.cells.shape)
        )

    @property
    def in_memory(self) -> bool:
        return True

    @property
    def gives_columns(self) -> bool:
        return False

    def flattened(self, axes: Axes) -> Self:
        return replace(self, axes=axes)

    def weighted(self, given: Any) -> Self:
        return super().weighted(uncommitted(given))

    def beside_parts(self, x: Array) -> Array:
        return uncommitted(x)  # type: ignore[no-any-return]

    def on_host(self) -> Self:
        """Each shard is copied as it is read."""
        weights = None if self.weights is None else host_float64(self.weights)
        return replace(self, dtype=FLOAT32, backend=NUMPY, weights=weights)

    def slabs(self, axis: int, least: int) -> Iterator[Any]:
        for shard in self._distinct_shards():
            data = to_host(shard.data) if self.backend is NUMPY else shard.data
            yield (
                data
                if self.axes is None
                else rearranged(data, self.axes.order, self.axes.flat_shape(data.shape))
            )

    def _distinct_shards(self) -> list[Any]:
        shards = (x for x in self.cells.addressable_shards if x.replica_id == 0)
        return sorted(shards, key=lambda shard: shard.index[0].start)

    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        if self.backend is NUMPY:
            return super().fold_parts(kernel, merge, cut)

        def on_device(part: Source) -> T:
            with computing_on(part.backend):  # Each thread has its own settings.
                return uncommitted(kernel(part))  # type: ignore[no-any-return]

        def merged(first: T, second: T) -> T:
            with computing_on(self.backend):
                return merge(first, second)

        parts = list(self._parts(ROWS, 1))
        return threads.fold(on_device, parts, merged, len(parts))

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        """The result is sharded as the rows are."""
        jax, sharding = sys.modules["jax"], self.cells.sharding
        starts = [shard.index[0].start for shard in self._distinct_shards()]
        results = dict(zip(starts, map(function, self._parts(ROWS, 1)), strict=True))
        pieces = [
            jax.device_put(results[x.index[0].start], x.device)
            for x in self.cells.addressable_shards
        ]
        by_rows = jax.NamedSharding(
            sharding.mesh, jax.sharding.PartitionSpec(sharding.spec[0])
        )
        shape = (self.shape[0], *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, by_rows, pieces)  # type: ignore[no-any-return]
