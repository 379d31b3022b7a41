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
from .._model.model import Model
from .._model.parameters import one_of, refuse
from .._pca import PCA
from .._platform.backend import backend_of
from .._platform.host import move, to_host
from ._tables import beside_model, by_feature, by_row, single_fit

Matrix = NDArray[np.float64]
Method = Literal["varimax", "promax"]

PROMAX_POWER = 4
SETTLED, MOST_STEPS = 1e-13, 10_000  # the criterion's relative gain in a step


class Rotation(NamedTuple):
    """What `rotate` returns."""

    #: Shape (d, k), equal to ``pca.loadings_ @ rotation``. The largest come first.
    loadings: Any
    #: The variance that each column accounts for, shape (k,). They add up to the kept
    #: variance.
    variances: Any
    #: Shape (k, k). It is orthogonal for varimax.
    rotation: Any
    #: From rows to scores of variance 1, which the loadings turn back into rows.
    transform: Callable[[Any], Any]


@entry_point
def rotate(pca: PCA, method: Method = "varimax", normalize: bool = True) -> Rotation:
    """Rotate the kept components, keeping the space that they span.

    ``"varimax"`` keeps the scores uncorrelated. ``"promax"`` then lets them correlate,
    with a power of 4. `normalize` gives each feature the same say (Kaiser), as in R.
    """
    fit = single_fit(pca, "rotate")
    one_of("method", method, get_args(Method))
    if not isinstance(normalize, bool | np.bool_):
        refuse("normalize", normalize, "True or False")
    deviations = to_host(fit.model.deviations).astype(float)
    k, real = len(deviations), int(np.count_nonzero(deviations))
    if real < max(k, 2):
        raise ValueError(
            f"rotate needs at least 2 components, all with some variance; this PCA has "
            f"{real} such of {k}. Fit it with more, or truncate it to those."
        )
    loadings = to_host(fit.model.components).T * (deviations / deviations[0])
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    heard = lengths > 64 * np.finfo(to_host(fit.model.mean).dtype).eps * lengths.max()
    rotation = _varimax(
        loadings / np.where(heard, lengths, np.inf) if normalize else loadings
    )
    if method == "promax":
        rotation = rotation @ _promax(loadings @ rotation)

    turned = loadings @ rotation
    # With correlated scores that is diag(Φ LᵀL), where Φ holds their correlations.
    squares = np.diag(np.linalg.solve(rotation.T @ rotation, turned.T @ turned))
    signs = np.sign(turned[abs(turned).argmax(axis=0), np.arange(k)])
    order = np.argsort(-squares, kind="stable")
    rotation, names = (rotation * signs)[:, order], [f"rotated{i}" for i in range(k)]
    return Rotation(
        by_feature(
            fit, beside_model(fit, to_host(pca._fit.loadings()) @ rotation), names
        ),
        beside_model(fit, squares[order] * deviations[0] ** 2),
        beside_model(fit, rotation),
        partial(_transform, copy(pca), turn=np.linalg.inv(rotation).T, names=names),
    )


@entry_point
def _transform(pca: PCA, X: Any, *, turn: Matrix, names: list[str]) -> Any:
    fit = pca._fit

    def prepare(model: Model, holes: bool) -> apply.OfRows:
        scores = apply.scores.prepare(model._replace(whiten=True, ridge=0.0), holes)
        own = move(turn, backend_of(model.mean), model.mean.dtype)
        return lambda rows: scores(rows) @ own

    return by_row(apply.scores._replace(prepare=prepare), fit, X, names)


def _varimax(loadings: Matrix) -> Matrix:
    """Maximises the variance of each column's squares, by polar steps."""
    rotation = np.eye(loadings.shape[1])
    best = _criterion(loadings)
    for _ in range(MOST_STEPS):
        turned = loadings @ rotation
        gradient = loadings.T @ (turned**3 - turned * np.mean(turned**2, axis=0))
        left, _, right = np.linalg.svd(gradient)
        step, least = left @ right, best + SETTLED * np.mean(turned**4)
        if _criterion(loadings @ step) <= least:  # stalled, perhaps at a saddle
            step = rotation @ _best_plane_rotation(turned)
        if (reached := _criterion(loadings @ step)) <= least:
            return rotation
        rotation, best = step, reached
    raise ValueError(
        f"varimax did not settle in {MOST_STEPS:,} steps. Keep fewer components."
    )


def _criterion(loadings: Matrix) -> float:
    return float(np.var(loadings**2, axis=0).sum())


def _best_plane_rotation(loadings: Matrix) -> Matrix:
    """Kaiser's closed form for each pair of columns, applied to the most promising."""
    (d, k), squares = loadings.shape, loadings**2
    fourths, skew = squares.T @ squares, (squares * loadings).T @ loadings
    sums, products = squares.sum(axis=0), 2 * loadings.T @ loadings
    differences, own = sums[:, None] - sums, np.diag(fourths)
    sine = 4 * (skew - skew.T) - 2 * differences * products / d
    cosine = own[:, None] + own - 6 * fourths - (differences**2 - products**2) / d
    gains = np.triu(np.hypot(sine, cosine) - cosine, 1)
    i, j = np.unravel_index(gains.argmax(), gains.shape)
    angle, turn = np.arctan2(sine[i, j], cosine[i, j]) / 4 * (i != j), np.eye(k)
    turn[j, i], turn[i, j] = np.sin(angle), -np.sin(angle)
    turn[i, i] = turn[j, j] = np.cos(angle)
    return turn


def _promax(loadings: Matrix) -> Matrix:
    """Hendrickson and White's fit to sharpened loadings, for scores of variance 1."""
    target = loadings * abs(loadings) ** (PROMAX_POWER - 1)
    mix = np.linalg.lstsq(loadings, target / abs(target).max(axis=0))[0]
    return np.asarray(mix * np.linalg.norm(np.linalg.inv(mix), axis=1))
