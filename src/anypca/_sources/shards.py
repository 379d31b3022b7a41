"""A JAX array whose rows are sharded over devices. Each shard is read on its own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._platform import threads
from .._platform.backend import NUMPY, backend_of
from .._platform.context import computing_on
from .._platform.dtypes import FLOAT32, float_type_on
from .._platform.host import host_float64, to_host
from .._platform.standard import Array, Shape
from .._solve.source import ROWS, BlockHint, Source, T
from .base import AxisRoles, BaseSource
from .memory import in_memory
from .slabs import SlabSource, SlabWish
from .values import rearranged


def shard_source(given: Any) -> ShardSource:
    backend = backend_of(given)
    return ShardSource(given, float_type_on(backend, given.dtype, "X"), backend)


def uncommitted(tree: Any) -> Any:
    """Copy arrays to a form that JAX moves to whichever device uses them."""
    jax = sys.modules["jax"]
    return jax.tree.map(
        lambda x: jax.numpy.asarray(np.asarray(x)) if isinstance(x, jax.Array) else x, tree
    )


@dataclass(eq=False, repr=False)
class ShardSource(SlabSource):
    axes: AxisRoles | None = None  # The first of these axes must count rows.

    @property
    def shape(self) -> Shape:
        return self.storage.shape if self.axes is None else self.axes.flat_shape(self.storage.shape)

    @property
    def in_memory(self) -> bool:
        return True

    @property
    def has_whole_columns(self) -> bool:
        return False

    def flattened(self, axes: AxisRoles) -> Self:
        return replace(self, axes=axes)

    def weighted(self, given: Any) -> Self:
        return super().weighted(uncommitted(given))

    def with_whole_stack(self) -> BaseSource:
        """Gather a stack, whose shards are of whole matrices and not of their rows."""
        if len(self.shape) == 2:
            return self
        return replace(in_memory(uncommitted(self.storage)), weights=self.weights)

    def replicated(self, x: Array) -> Array:
        return uncommitted(x)  # type: ignore[no-any-return]

    def on_host(self) -> Self:
        """Switch to numpy. Each shard is copied when it is read."""
        weights = None if self.weights is None else host_float64(self.weights)
        return replace(self, dtype=FLOAT32, backend=NUMPY, weights=weights)

    def read_arrays(self, axis: int, wish: SlabWish) -> Iterator[Any]:
        for shard in self._distinct_shards():
            data = to_host(shard.data) if self.backend is NUMPY else shard.data
            yield (
                data
                if self.axes is None
                else rearranged(data, self.axes.order, self.axes.flat_shape(data.shape))
            )

    def _distinct_shards(self) -> list[Any]:
        shards = (x for x in self.storage.addressable_shards if x.replica_id == 0)
        return sorted(shards, key=lambda shard: shard.index[0].start)

    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> T:
        if self.backend is NUMPY:
            return super().fold_slabs(kernel, merge, hint)

        def on_device(slab: Source) -> T:
            with computing_on(slab.backend):  # Each thread has its own settings.
                return uncommitted(kernel(slab))  # type: ignore[no-any-return]

        def merged(first: T, second: T) -> T:
            with computing_on(self.backend):
                return merge(first, second)

        slabs = list(self._slabs(ROWS, SlabWish()))
        return threads.fold(on_device, slabs, merged, len(slabs))

    def map_slabs(self, function: Callable[[Source], Array]) -> Array:
        """Apply a function to each shard, and shard the result as the rows are."""
        jax, sharding = sys.modules["jax"], self.storage.sharding
        starts = [shard.index[0].start for shard in self._distinct_shards()]
        results = dict(zip(starts, map(function, self._slabs(ROWS, SlabWish())), strict=True))
        pieces = [
            jax.device_put(results[x.index[0].start], x.device)
            for x in self.storage.addressable_shards
        ]
        by_rows = jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec(sharding.spec[0]))
        shape = (self.shape[0], *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, by_rows, pieces)  # type: ignore[no-any-return]
