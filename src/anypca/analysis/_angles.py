"""How far apart two models' subspaces are."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._model.entry import entry_point
from .._model.unknown import known
from .._pca import PCA
from .._platform.host import to_host
from .._solve.model import Model
from ._tables import like_model, require_same_features, single_fit


@entry_point
def angles(a: PCA, b: PCA) -> Any:
    """Measure how far apart the subspaces of two models are.

    Parameters
    ----------
    a, b : PCA
        Fitted models of the same features. Their k and their libraries may differ.

    Returns
    -------
    array of shape (m,)
        The principal angles in radians, smallest first, in the library of `a`. m is the
        smaller of the two numbers of components that have any variance.

    Examples
    --------
    >>> a, b = PCA(1).fit([[0, 0], [1, 0]]), PCA(1).fit([[0, 0], [1, 1]])
    >>> np.degrees(angles(a, b))
    array([45.])
    """
    fits = [single_fit(pca, "angles") for pca in (a, b)]
    require_same_features(fits[0], fits[1], "angles")
    small, large = sorted(
        (_basis(fit.whole_model) for fit in fits), key=lambda basis: basis.shape[1]
    )
    # Cosines are inaccurate for small angles and sines for large ones, so use both.
    along = large.T @ small
    cosines = np.linalg.svd(along, compute_uv=False)
    sines = np.linalg.svd(small - large @ along, compute_uv=False)[::-1]
    return like_model(fits[0], np.arctan2(sines, cosines))


def _basis(model: Model) -> Any:
    real = to_host(known(model.deviations)) > 0
    return np.linalg.qr(to_host(model.components)[real].T.astype(float))[0]
