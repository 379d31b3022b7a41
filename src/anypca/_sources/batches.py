"""The batches of a stream, as data loaders yield them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._platform.backend import is_array, is_tensor
from .._platform.releases import optional
from .._platform.sparse import is_sparse
from .._platform.standard import Shape
from .files import is_lazy_frame
from .frames import is_frame
from .values import is_dask, require_no_file


def unpacked(batch: Any) -> tuple[Any, Any]:
    """Return the rows and weights of a mapping, an (inputs, labels) pair or rows."""
    if isinstance(batch, Mapping):
        if "X" not in batch or batch.keys() - {"X", "sample_weight"}:
            raise ValueError(
                'A batch that is a mapping needs the key "X", and may have only '
                f'"sample_weight"; got {list(batch)}.'
            )
        return batch["X"], batch.get("sample_weight")
    if isinstance(batch, tuple | list) and batch and _is_table(batch[0]):
        inputs, *others = batch
        if len(others) > 1:
            raise ValueError(
                f"A batch has {len(batch)} items, and only a pair can be read as inputs and "
                "targets. Pass the inputs alone, as in (batch[0] for batch in loader), or with "
                'weights as {"X": X, "sample_weight": weights}. If the items are more rows, '
                "concatenate them, or pass each as a batch."
            )
        if others:
            _require_no_more_rows(_shape(inputs), _shape(others[0]))
        return inputs, None
    return batch, None


def require_not_collated(batch: Any) -> None:
    """Refuse a list of 1-D tensors, which could be either rows or columns."""
    if isinstance(batch, tuple | list) and is_tensor(batch[0]) and batch[0].ndim == 1:
        raise ValueError(
            "The batch is a list of 1-D tensors, which could be rows or columns. A "
            "DataLoader collates lists of numbers into columns: pass "
            "torch.stack(batch, dim=1) for those, and torch.stack(batch) for rows."
        )


def _require_no_more_rows(inputs: Shape, other: Shape) -> None:
    """Refuse a second table that looks like more rows, and not like labels."""
    if len(other) > 1 and other[1:] == inputs[1:] and other[0] != inputs[0]:
        raise ValueError(
            f"A batch is a list of tables with {inputs[0]} and {other[0]} rows, which "
            "cannot be inputs and their labels. Concatenate them, or pass each as a "
            "batch of its own."
        )


def _shape(item: Any) -> Shape:
    if isinstance(item, tuple | list):
        return (len(item), *_shape(item[0])) if item else (0,)
    return tuple(getattr(item, "shape", ()))


def _is_table(item: Any) -> bool:
    if isinstance(item, tuple | list):
        return not item or hasattr(item[0], "__len__")
    return len(getattr(item, "shape", ())) >= 2


def checked_batches(given: Any, progress: bool) -> Iterable[Any]:
    """Refuse what would be taken apart into rows, columns, keys or letters."""
    require_no_file(given, "X")
    needed = "fit_batches takes an iterable of batches"
    is_matrix = (is_array(given) or is_dask(given) or is_sparse(given)) and given.ndim == 2
    if is_matrix or is_frame(given) or is_lazy_frame(given):
        raise TypeError(f"{needed}, and this is one table. Pass it to fit, or to partial_fit.")
    if isinstance(given, Mapping):
        raise TypeError(f"{needed}. Put one batch in a list, or pass a mapping's values().")
    if not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise TypeError(f"{needed}; got {type(given).__name__}.")
    if not progress:
        return given  # type: ignore[no-any-return]
    bar: Iterable[Any] = optional("tqdm.auto").tqdm(given, desc="PCA", unit="batch")
    return bar
