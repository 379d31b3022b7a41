"""Turning the loadings so that each feature belongs to few components."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from .._model import apply
from .._model.entry import entry_point
from .._model.parameters import one_of
from .._pca import PCA
from .._platform.backend import backend_of
from .._platform.host import move, to_host
from .._solve.checks import raise_bad_parameter
from .._solve.model import Model
from .._solve.products import matmul
from .._statistics.posterior import NewRows
from ._tables import by_feature, by_row, like_model, single_fit

Matrix = NDArray[np.float64]
Method = Literal["varimax", "promax"]

PROMAX_POWER = 4
# Varimax stops when a step raises its criterion by less than this share.
SETTLED, MAX_STEPS = 1e-13, 10_000


class Rotation(NamedTuple):
    """The rotated components that `rotate` returns, largest first.

    Attributes
    ----------
    loadings : table of shape (d, k)
        These equal ``pca.loadings_ @ rotation``.
    variances : array of shape (k,)
        The variance that each column accounts for. They add up to the kept variance.
    rotation : array of shape (k, k)
        It is orthogonal for varimax.
    transform : callable
        Maps rows (m, d) to scores (m, k) of variance 1, which go with these loadings.
    """

    loadings: Any
    variances: Any
    rotation: Any
    transform: Callable[[Any], Any]


@entry_point
def rotate(pca: PCA, method: Method = "varimax", normalize: bool = True) -> Rotation:
    """Rotate the kept components, so that each feature loads mainly on one.

    The space that they span does not change.

    Parameters
    ----------
    pca : PCA
        A fitted model with at least two components, all of which have some variance.
    method : {"varimax", "promax"}, default="varimax"
        Varimax keeps the scores uncorrelated. Promax, with a power of 4, then lets them
        correlate for a simpler pattern.
    normalize : bool, default=True
        Give every feature the same influence (Kaiser's normalisation), as R does.

    Returns
    -------
    Rotation
        The rotated loadings, their variances, and a function for the scores.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> rotate(PCA(2, scale=True).fit(load_iris().data)).variances.round(1)
    array([2.7, 1.1])
    """
    fit = single_fit(pca, "rotate")
    one_of("method", method, get_args(Method))
    if not isinstance(normalize, bool | np.bool_):
        raise_bad_parameter("normalize", normalize, "True or False")
    deviations = to_host(fit.model.deviations).astype(float)
    k, real = len(deviations), int(np.count_nonzero(deviations))
    if real < max(k, 2):
        raise ValueError(
            f"rotate needs at least 2 components, all with some variance; this PCA has "
            f"{real} such of {k}. Fit it with more, or truncate it to those."
        )
    loadings = to_host(fit.model.components).T * (deviations / deviations[0])
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    nonzero = lengths > 64 * np.finfo(to_host(fit.model.mean).dtype).eps * lengths.max()
    rotation = _varimax(loadings / np.where(nonzero, lengths, np.inf) if normalize else loadings)
    if method == "promax":
        rotation = rotation @ _promax(loadings @ rotation)

    turned = loadings @ rotation
    # For correlated scores, each column's variance is diag(Φ LᵀL), where Φ holds their
    # correlations.
    squares = np.diag(np.linalg.solve(rotation.T @ rotation, turned.T @ turned))
    signs = np.sign(turned[abs(turned).argmax(axis=0), np.arange(k)])
    order = np.argsort(-squares, kind="stable")
    rotation = (rotation * signs)[:, order]
    names = [f"rotated{i}" for i in range(k)]
    return Rotation(
        by_feature(fit, like_model(fit, to_host(pca._fit.loadings()) @ rotation), names),
        like_model(fit, squares[order] * deviations[0] ** 2),
        like_model(fit, rotation),
        partial(_transform, copy(pca), turn=np.linalg.inv(rotation).T, names=names),
    )


@entry_point
def _transform(pca: PCA, X: Any, *, turn: Matrix, names: list[str]) -> Any:
    fit = pca._fit

    def prepare(model: Model, rows: NewRows) -> apply.BlockFunction:
        scores = apply.component_scores.prepare(model._replace(whiten=True, ridge=0.0), rows)
        own = move(turn, backend_of(model.mean), model.mean.dtype)
        return lambda rows: matmul(scores(rows), own)

    return by_row(apply.component_scores._replace(prepare=prepare), fit, X, names)


def _varimax(loadings: Matrix) -> Matrix:
    """Maximise the variance of each column's squared loadings (Kaiser, 1958).

    Each step takes the orthogonal polar factor of the criterion's gradient.
    """
    rotation = np.eye(loadings.shape[1])
    best = _criterion(loadings)
    for _ in range(MAX_STEPS):
        turned = loadings @ rotation
        gradient = loadings.T @ (turned**3 - turned * np.mean(turned**2, axis=0))
        left, _, right = np.linalg.svd(gradient)
        step, least = left @ right, best + SETTLED * np.mean(turned**4)
        # The step has stalled, perhaps at a saddle point.
        if _criterion(loadings @ step) <= least:
            step = rotation @ _best_plane_rotation(turned)
        if (reached := _criterion(loadings @ step)) <= least:
            return rotation
        rotation, best = step, reached
    raise ValueError(f"varimax did not settle in {MAX_STEPS:,} steps. Keep fewer components.")


def _criterion(loadings: Matrix) -> float:
    return float(np.var(loadings**2, axis=0).sum())


def _best_plane_rotation(loadings: Matrix) -> Matrix:
    """Rotate the pair of columns that gains most, by Kaiser's closed form."""
    (d, k), squares = loadings.shape, loadings**2
    fourths, skew = squares.T @ squares, (squares * loadings).T @ loadings
    sums, products = squares.sum(axis=0), 2 * loadings.T @ loadings
    differences, own = sums[:, None] - sums, np.diag(fourths)
    sine = 4 * (skew - skew.T) - 2 * differences * products / d
    cosine = own[:, None] + own - 6 * fourths - (differences**2 - products**2) / d
    gains = np.triu(np.hypot(sine, cosine) - cosine, 1)
    i, j = np.unravel_index(gains.argmax(), gains.shape)
    angle = np.arctan2(sine[i, j], cosine[i, j]) / 4 * (i != j)
    turn = np.eye(k)
    turn[j, i], turn[i, j] = np.sin(angle), -np.sin(angle)
    turn[i, i] = turn[j, j] = np.cos(angle)
    return turn


def _promax(loadings: Matrix) -> Matrix:
    """Regress on sharpened loadings (Hendrickson and White), and rescale."""
    target = loadings * abs(loadings) ** (PROMAX_POWER - 1)
    mix = np.linalg.lstsq(loadings, target / abs(target).max(axis=0))[0]
    return np.asarray(mix * np.linalg.norm(np.linalg.inv(mix), axis=1))
