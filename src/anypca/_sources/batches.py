"""The batches of a stream, as data loaders yield them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def inputs_of(batch: Any) -> Any:
    """The inputs of an (inputs, labels) pair, as a data loader yields them."""
    if isinstance(batch, tuple | list) and batch and _is_table(batch[0]):
        return batch[0]
    return batch


def _is_table(item: Any) -> bool:
    if isinstance(item, tuple | list):
        return not item or hasattr(item[0], "__len__")
    return len(getattr(item, "shape", ())) >= 2


def with_progress(batches: Iterable[Any]) -> Iterable[Any]:
    from tqdm.auto import tqdm

    bar: Iterable[Any] = tqdm(batches, desc="PCA", unit="batch")
    return bar
