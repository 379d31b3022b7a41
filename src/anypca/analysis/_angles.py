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
        stack, and stacks broadcast. Those of xarray input with named `sample_axes` are matched by
        name, and any dimensions that only `b` has come first.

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
    names = [fit.features.grid.stack if fit.features.grid else () for fit in fits]
    dims = [dim for dim in names[1] if dim not in names[0]] + [*names[0]] if all(names) else []
    (first, of_first), (second, of_second) = (
        [_along(dims, own, x) if dims else x for x in _bases(fit.whole_model)]
        for fit, own in zip(fits, names, strict=True)
    )
    try:
        of_first, of_second = np.broadcast_arrays(of_first, of_second)
    except ValueError:
        raise ValueError(
            f"angles needs stacks that broadcast; got {of_first.shape} and {of_second.shape}."
        ) from None
    stack = of_first.shape
    first, second = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (first, second))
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


def _along(dims: list[str], own: tuple[str, ...], x: Any) -> Any:
    """Put the leading axes, which have their own names, in the order of `dims`."""
    x = np.moveaxis(x, [own.index(dim) for dim in dims if dim in own], range(len(own)))
    return np.expand_dims(x, [i for i, dim in enumerate(dims) if dim not in own])


def _bases(model: Model) -> tuple[Any, Any]:
    """Return orthonormal columns, and how many leading ones span the components with variance."""
    is_null = to_host(known(model.deviations)) <= 0
    order = np.argsort(is_null, axis=-1, kind="stable")[..., None]
    axes = np.take_along_axis(to_host(model.components), order, -2).astype(float)
    return np.linalg.qr(axes.mT)[0], np.count_nonzero(~is_null, axis=-1)
