"""The fitted attributes. All but the components are copies, so as to be read-only."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._model.fit import Fit, NotFittedError
from ._platform.ambient import plain_arithmetic
from ._platform.backend import backend_of, namespace
from ._platform.buffers import compact

# A model is in the library of its data, which no annotation can know.
Array: TypeAlias = Any


def _copy(x: Array) -> Array:
    with plain_arithmetic(backend_of(x)):
        return namespace(x).astype(x, x.dtype, copy=True)


class FittedAttributes:
    _state: Fit | None = None

    @property
    def _fit(self) -> Fit:
        if self._state is None:
            raise NotFittedError(
                "This PCA is not fitted yet. Call fit, or partial_fit with at least 2 "
                "rows in all, first."
            )
        return self._state

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None and self._state.ready

    @property
    def components_(self) -> Array:
        """Orthonormal axes, shape (k, d). Each one's largest entry is positive.

        Signs may be flipped, as in ``pca.components_[0] *= -1``. The flips last through
        `save`, `to` and `truncate`, and end at the next fit or batch.
        """
        return self._fit.model.components

    @components_.setter
    def components_(self, components: Array) -> None:
        self._state = self._fit.with_components(components)

    @property
    def loadings_(self) -> Array:
        """Components times their standard deviations, shape (d, k).

        With ``scale=True`` these are the correlations of features and scores.
        """
        fit = self._fit
        with plain_arithmetic(fit.backend):
            loadings = fit.model.components.mT * fit.model.deviations[..., None, :]
            return compact(loadings, loadings.dtype)

    @property
    def mean_(self) -> Array:
        """The mean of each feature, shape (d,). Zeros with ``center=False``."""
        return _copy(self._fit.model.mean)

    @property
    def scale_(self) -> Array:
        """What each feature is divided by, shape (d,). 1 if unscaled or constant."""
        return _copy(self._fit.model.scale)

    @property
    def explained_variance_(self) -> Array:
        """The variance along each component, with divisor n - 1, shape (k,)."""
        return _copy(self._fit.model.variances)

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each component's share of the total variance, shape (k,)."""
        return _copy(self._fit.model.ratios)

    @property
    def singular_values_(self) -> Array:
        """The singular values of the centred and scaled data, shape (k,)."""
        return _copy(self._fit.model.singular_values)

    @property
    def noise_variance_(self) -> Array:
        """The discarded variance over d - k, as an array without axes."""
        return _copy(self._fit.model.noise_variance)

    @property
    def n_components_(self) -> int:
        """The number of components kept, k."""
        return int(self._fit.model.components.shape[-2])

    @property
    def n_samples_(self) -> int:
        """The number of rows of positive weight, n."""
        return self._fit.count

    @property
    def n_features_in_(self) -> int:
        """The number of features, d."""
        return self._fit.width

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The column names. Present only after a fit on a data frame."""
        if self._fit.names is None:
            raise AttributeError("feature_names_in_ needs a fit on a data frame.")
        return np.array(self._fit.names, dtype=object)

    @property
    def solver_(self) -> str:
        """The route: ``"covariance_eigh"``, ``"gram_eigh"`` or ``"krylov"``."""
        return self._fit.model.solver
