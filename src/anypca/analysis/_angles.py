"""How far apart two models' subspaces are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .._model.entry import entry_point
from .._pca import PCA
from .._platform.host import to_host
from ._tables import beside_model, single_fit


@entry_point
def angles(a: PCA, b: PCA) -> Any:
    """The principal angles between two models' subspaces, in radians, smallest first.

    There are as many as the smaller model has components with any variance. They are in
    the first model's library.
    """
    fits = [single_fit(pca, "angles") for pca in (a, b)]
    first, second = (replace(fit.features, weights=None, empty=None) for fit in fits)
    first.joined(second, "angles")
    small, large = sorted(map(_basis, (a, b)), key=lambda basis: basis.shape[1])
    # Cosines lose small angles and sines large ones, so each angle takes both.
    along = large.T @ small
    cosines = np.linalg.svd(along, compute_uv=False)
    sines = np.linalg.svd(small - large @ along, compute_uv=False)[::-1]
    return beside_model(fits[0], np.arctan2(sines, cosines))


def _basis(pca: PCA) -> Any:
    real = to_host(pca.singular_values_) > 0
    return np.linalg.qr(to_host(pca.components_)[real].T.astype(float))[0]
