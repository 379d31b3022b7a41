"""The batches of a stream, as data loaders yield them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def unpacked(batch: Any) -> tuple[Any, Any]:
    """Rows and weights: of a mapping, of an (inputs, labels) pair, or of rows alone."""
    if isinstance(batch, Mapping):
        if "X" not in batch or batch.keys() - {"X", "sample_weight"}:
            raise ValueError(
                'A batch that is a mapping needs the key "X", and may have only '
                f'"sample_weight"; got {list(batch)}.'
            )
        return batch["X"], batch.get("sample_weight")
    if isinstance(batch, tuple | list) and batch and _is_table(batch[0]):
        return batch[0], None
    return batch, None


def _is_table(item: Any) -> bool:
    if isinstance(item, tuple | list):
        return not item or hasattr(item[0], "__len__")
    return len(getattr(item, "shape", ())) >= 2


def with_progress(batches: Iterable[Any]) -> Iterable[Any]:
    from tqdm.auto import tqdm

    bar: Iterable[Any] = tqdm(batches, desc="PCA", unit="batch")
    return bar
