"""What the functions of a fitted model share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._model import apply
from .._model.entry import not_a_model
from .._model.fit import Fit
from .._model.summary import html_table, html_text, require_single, text_table
from .._pca import PCA
from .._platform.host import move
from .._platform.standard import Array


def any_fit(pca: PCA, purpose: str) -> Fit:
    if not isinstance(pca, PCA):
        raise not_a_model(pca, purpose)
    return pca._fit


def single_fit(pca: PCA, purpose: str) -> Fit:
    require_single(fit := any_fit(pca, purpose), purpose)
    return fit


def require_same_features(a: Fit, b: Fit, purpose: str) -> None:
    first, second = (replace(fit.features, weights=None, empty=None) for fit in (a, b))
    first.joined(second, purpose)


def like_model(fit: Fit, values: Any) -> Array:
    """Move numbers from the host to the model's library, device and type."""
    return move(values, fit.backend, fit.whole_model.mean.dtype)


def by_feature(fit: Fit, table: Array, columns: Sequence[str]) -> Any:
    """Label a (d, k) table, if the fit had labels."""
    return fit.features.label(table, 0, columns) if fit.features.are_labelled else table


def by_row(row_function: apply.RowFunction, fit: Fit, X: Any, columns: Sequence[str]) -> Any:
    """Run a row function on X, and label its table if X or the fit had labels."""
    data = apply.read(fit, X)
    return data.samples.table(row_function(fit, data), columns, fit.features)


class Shown(NamedTuple):
    """A result as it is shown: a sentence, and a table of text."""

    caption: str
    header: Sequence[str]
    rows: list[list[str]]

    def text(self) -> str:
        return f"{self.caption}\n{text_table(self.header, self.rows)}"

    def html(self) -> str:
        return f"<div>{html_text('p', self.caption)}{html_table(self.header, self.rows)}</div>"


def in_figures(values: Any, least: float = 0.0) -> list[str]:
    """Write numbers with the same decimals, which give the largest three digits or more."""
    largest = float(np.max(abs(values), initial=least, where=np.isfinite(values))) or 1.0
    if not 1e-3 < largest < 1e7:
        return [f"{x:.3e}" for x in values]
    return [f"{x:z.{max(3 - math.ceil(math.log10(largest)), 0) + (largest > 1)}f}" for x in values]
