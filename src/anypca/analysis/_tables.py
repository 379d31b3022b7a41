"""What the functions of a fitted model share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._model import apply
from .._model.fit import Fit
from .._model.summary import require_single
from .._pca import PCA
from .._platform.host import move
from .._platform.standard import Array


def single_fit(pca: PCA, purpose: str) -> Fit:
    if not isinstance(pca, PCA):
        raise TypeError(f"{purpose} takes a fitted PCA; got {type(pca).__name__}.")
    require_single(pca._fit, purpose)
    return pca._fit


def beside_model(fit: Fit, values: Any) -> Array:
    """Numbers from the host, in the model's library, device and type."""
    return move(values, fit.backend, fit.whole_model.mean.dtype)


def by_feature(fit: Fit, table: Array, columns: Sequence[str]) -> Any:
    """A (d, k) table."""
    return fit.features.label(table, 0, columns) if fit.features.are_labelled else table


def by_row(row_map: apply.RowMap, fit: Fit, X: Any, columns: Sequence[str]) -> Any:
    """A table with a row for each row of X."""
    data = apply.read(fit, X)
    return data.samples.table(row_map(fit, data), columns, fit.features)
