"""Sources that count how they are read, and a measure of memory."""

import tracemalloc
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import dask.array as da
import h5py
import numpy as np
import zarr
from zarr.storage import MemoryStore, WrapperStore

from anypca._platform.backend import NUMPY
from anypca._sources.arrays import ArraySource


class CountingStore(WrapperStore):
    """A zarr store that counts the fetches of each key."""

    def __init__(self, store):
        super().__init__(store)
        self.fetches = Counter()

    async def get(self, key, prototype, byte_range=None):
        self.fetches[key] += 1
        return await super().get(key, prototype, byte_range)


def counting_zarr(X, chunks):
    """X as a zarr array, and a counter of the fetches of each chunk."""
    store = CountingStore(MemoryStore())
    array = zarr.create_array(store, data=X, chunks=chunks, compressors=None)
    store.fetches.clear()
    return array, store.fetches


class CountingDataset(h5py.Dataset):
    """Records the size of each read in `sizes`, and chunks touched in `fetches`."""

    def __init__(self, dataset):
        super().__init__(dataset.id)
        self.sizes, self.fetches = [], Counter()

    def __getitem__(self, where, **options):
        self._record(where)
        return super().__getitem__(where, **options)

    def read_direct(self, dest, source_sel=None, dest_sel=None):
        self._record(... if source_sel is None else source_sel)
        super().read_direct(dest, source_sel, dest_sel)

    def _record(self, where):
        indices = np.indices(self.shape, sparse=True)
        picked = [np.broadcast_to(index, self.shape)[where] for index in indices]
        self.sizes.append(picked[0].size)
        if self.chunks and picked[0].size:
            rows = np.unique(picked[0][:, 0] // self.chunks[0])
            columns = np.unique(picked[1][0] // self.chunks[1])
            self.fetches.update((row, column) for row in rows for column in columns)


def counting_dask(X, chunks):
    """X as a Dask array, and a counter of the reads of each block, on threads."""
    reads = Counter()

    def count(block, block_id=None):
        reads[block_id] += 1
        return block

    return da.from_array(X, chunks).map_blocks(count, meta=X[:0]), reads


@contextmanager
def allocating_less_than(size):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size, f"{peak:,} bytes"


@dataclass(eq=False)
class CountingSource(ArraySource):
    """An array in memory that records the float of each pass, and watches blocks."""

    floats: list = field(default_factory=list)
    before_block: Callable = lambda: None

    def fold(self, kernel, merge, hint):
        self.floats.append(hint.dtype)

        def watched(block):
            self.before_block()
            return kernel(block)

        return super().fold(watched, merge, hint)


def counting_source(X, **options):
    return CountingSource(X, X.dtype, NUMPY, **options)
