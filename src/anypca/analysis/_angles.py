"""How far apart two models' subspaces are."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._model.entry import entry_point
from .._model.unknown import known
from .._pca import PCA
from .._platform.host import to_host
from .._solve.model import Model
from ._tables import any_fit, like_model, require_same_features


@entry_point
def angles(a: PCA, b: PCA) -> Any:
    """Measure how far apart the subspaces of two models are.

    Parameters
    ----------
    a, b : PCA
        Fitted models of the same features. Their k and their libraries may differ. Either may be a
        stack, and stacks broadcast.

    Returns
    -------
    array of shape (..., m)
        The principal angles in radians, smallest first, in the library of `a`. m is the smaller
        of the two numbers of components that have any variance. Where some pairs of a stack have
        fewer than others, they end in NaN.

    Examples
    --------
    >>> a, b = PCA(1).fit([[0, 0], [1, 0]]), PCA(1).fit([[0, 0], [1, 1]])
    >>> np.degrees(angles(a, b))
    array([45.])
    """
    fits = [any_fit(pca, "angles") for pca in (a, b)]
    require_same_features(fits[0], fits[1], "angles")
    shapes = [tuple(fit.whole_model.mean.shape[:-1]) for fit in fits]
    try:
        stack = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"angles needs stacks that broadcast; got {shapes[0]} and {shapes[1]}."
        ) from None
    (first, of_first), (second, of_second) = (_bases(fit.whole_model, stack) for fit in fits)
    found = np.full((*stack, np.minimum(of_first, of_second).max()), np.nan)
    for counts in set(zip(of_first.flat, of_second.flat, strict=True)):
        alike = (of_first == counts[0]) & (of_second == counts[1])
        bases = first[alike][..., : counts[0]], second[alike][..., : counts[1]]
        small, large = bases if counts[0] < counts[1] else bases[::-1]
        # Cosines are inaccurate for small angles and sines for large ones, so use both.
        along = large.mT @ small
        cosines = np.linalg.svd(along, compute_uv=False)
        sines = np.linalg.svd(small - large @ along, compute_uv=False)[..., ::-1]
        found[..., : min(counts)][alike] = np.arctan2(sines, cosines)
    return like_model(fits[0], found)


def _bases(model: Model, stack: tuple[int, ...]) -> tuple[Any, Any]:
    """Return orthonormal columns, and how many leading ones span the components with variance."""
    is_null = to_host(known(model.deviations)) <= 0
    order = np.argsort(is_null, axis=-1, kind="stable")[..., None]
    bases = np.linalg.qr(np.take_along_axis(to_host(model.components), order, -2).astype(float).mT)[
        0
    ]
    counts = np.count_nonzero(~is_null, axis=-1)
    return np.broadcast_to(bases, stack + bases.shape[-2:]), np.broadcast_to(counts, stack)
