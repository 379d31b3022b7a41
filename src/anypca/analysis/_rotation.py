"""Turning the loadings so that each feature belongs to few components."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from .._model import apply
from .._model.entry import entry_point
from .._model.parameters import one_of
from .._model.summary import feature_label
from .._pca import PCA
from .._platform.backend import backend_of
from .._platform.context import computing_on
from .._platform.host import move, to_host
from .._solve.checks import raise_bad_parameter
from .._solve.model import Model
from .._solve.products import matmul
from .._statistics.posterior import NewRows
from ._criteria import Matrix, correlations_after, oblimin, promax, varimax
from ._tables import Shown, by_feature, by_row, in_figures, like_model, single_fit

Method = Literal["varimax", "promax", "oblimin"]
MOST_FEATURES = 60  # A rotation shows so many, as pandas would.


class Rotation(NamedTuple):
    """The rotated components that `rotate` returns, largest first. They print as a table.

    Attributes
    ----------
    loadings : table of shape (d, k)
        These equal ``pca.loadings_ @ rotation``.
    variances : array of shape (k,)
        The variance that each column accounts for. They add up to the kept variance. Where the
        scores correlate and the features have very unequal units, one can be negative.
    rotation : array of shape (k, k)
        It is orthogonal for varimax.
    transform : callable
        Maps rows (m, d) to scores (m, k) of variance 1, which go with these loadings.
    """

    loadings: Any
    variances: Any
    rotation: Any
    transform: Callable[[Any], Any]

    @property
    def correlations(self) -> Any:
        """The correlations between the rotated scores, (k, k). For varimax they are 0."""
        with computing_on(backend := backend_of(self.rotation)):
            found = correlations_after(to_host(self.rotation).astype(float))
            return move(found, backend, self.rotation.dtype)

    @property
    def structure(self) -> Any:
        """Each feature's covariance with each rotated score, (d, k).

        These are correlations if the model is scaled. For varimax they equal the `loadings`.
        """
        own: Any = self.transform
        return own.table(own.loadings @ correlations_after(own.rotation))

    @property
    def communalities(self) -> Any:
        """Each feature's variance in the kept components, (d,), which no rotation changes.

        It is a share of 1 if the model is scaled.
        """
        own: Any = self.transform
        return own.table(own.communalities)

    def _shown(self) -> Shown:
        own: Any = self.transform
        fit, loadings, correlations = own.pca._fit, own.loadings, correlations_after(own.rotation)
        features = np.arange(d := len(loadings))[fit.features.kept].ravel()[:MOST_FEATURES]
        # Unscaled, each feature has units of its own.
        figures, communalities = (
            partial(in_figures, least=float(fit.model.scaled)),
            own.communalities,
        )
        rows = [
            [feature_label(fit, i), *figures(loadings[i]), *figures(communalities[[i]])]
            for i in features
        ]
        rows.append(["Variance", *in_figures(to_host(self.variances)), ""])
        if abs(correlations - np.eye(len(correlations))).max() > 1e-6:
            pairs = zip(own.names, correlations, strict=True)
            rows += [[f"Correlation with {name}", *in_figures(row), ""] for name, row in pairs]
        some = f"{len(features)} of " * (len(features) < d)
        return Shown(
            f"The loadings of {some}{d:,} features.", ["", *own.names, "Communality"], rows
        )

    def __repr__(self) -> str:
        return self._shown().text()

    def _repr_html_(self) -> str:
        return self._shown().html()


@entry_point
def rotate(pca: PCA, method: Method = "varimax", normalize: bool = True) -> Rotation:
    """Rotate the kept components, so that each feature loads mainly on one.

    The space that they span does not change.

    Parameters
    ----------
    pca : PCA
        A fitted model with at least two components, all of which have some variance.
    method : {"varimax", "promax", "oblimin"}, default="varimax"
        Varimax keeps the scores uncorrelated. The others start from it, and let the scores
        correlate for a simpler pattern: promax with a power of 4, and direct oblimin with a
        parameter of 0 (quartimin).
    normalize : bool, default=True
        Give every feature the same influence in each step (Kaiser's normalisation), as SPSS
        does. R's ``oblimin`` and ``promax`` do not by default.

    Returns
    -------
    Rotation
        The rotated loadings, their variances and correlations, and a function for the scores.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> rotate(PCA(2, scale=True).fit(load_iris().data)).variances.round(1)
    array([2.7, 1.1])
    """
    fit = single_fit(pca, "rotate")
    pca._whole_state.require_true_loadings("rotate")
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
    weighed = loadings / np.where(nonzero, lengths, np.inf) if normalize else loadings
    rotation = varimax(weighed)
    if method != "varimax":
        rotation = rotation @ (promax if method == "promax" else oblimin)(weighed @ rotation)
    turned = loadings @ rotation
    # For correlated scores, each column's variance is diag(Φ LᵀL), where Φ holds their
    # correlations.
    squares = np.diag(correlations_after(rotation) @ turned.T @ turned)
    signs = np.sign(turned[abs(turned).argmax(axis=0), np.arange(k)])
    order = np.argsort(-squares, kind="stable")
    rotation = (rotation * signs)[:, order]
    scores = RotatedScores(copy(pca), rotation, [f"rotated{i}" for i in range(k)])
    variances = like_model(fit, squares[order] * deviations[0] ** 2)
    return Rotation(scores.table(scores.loadings), variances, like_model(fit, rotation), scores)


@dataclass(frozen=True, eq=False, repr=False)
class RotatedScores:
    """`Rotation.transform`, with the model as it was when it was rotated."""

    pca: PCA
    rotation: Matrix
    names: list[str]

    @property
    def _unrotated(self) -> Matrix:
        with computing_on((fit := self.pca._fit).backend):
            return to_host(fit.loadings()).astype(float)

    @property
    def loadings(self) -> Matrix:
        return self._unrotated @ self.rotation

    @property
    def communalities(self) -> Matrix:
        return np.sum(self._unrotated**2, axis=1)  # type: ignore[no-any-return]

    def table(self, values: Matrix) -> Any:
        """Put numbers for each feature in the model's library, with its labels."""
        with computing_on((fit := self.pca._fit).backend):
            return by_feature(fit, like_model(fit, values), self.names)

    def __call__(self, X: Any) -> Any:
        return _transform(self.pca, X, np.linalg.inv(self.rotation).T, self.names)


@entry_point
def _transform(pca: PCA, X: Any, turn: NDArray[Any], names: list[str]) -> Any:
    fit = pca._fit

    def prepare(model: Model, rows: NewRows) -> apply.BlockFunction:
        scores = apply.component_scores.prepare(model._replace(whiten=True, ridge=0.0), rows)
        own = move(turn, backend_of(model.mean), model.mean.dtype)
        return lambda rows: matmul(scores(rows), own)

    return by_row(apply.component_scores._replace(prepare=prepare), fit, X, names)
