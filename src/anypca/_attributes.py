"""The fitted attributes. All but the components are copies, so as to be read-only."""

from __future__ import annotations

import math
import sys
from typing import Any, TypeAlias

from numpy.typing import NDArray

from ._labels.names import as_objects
from ._model.entry import entry_points
from ._model.fit import Fit, NotFittedError
from ._model.stream import Stream, as_fit
from ._platform.backend import namespace
from ._platform.buffers import compact

# A model is in the library of its data, which no annotation can know.
Array: TypeAlias = Any


@entry_points
class FittedAttributes:
    _held: Stream | None = None

    @property
    def _state(self) -> Fit | None:
        return None if self._held is None else as_fit(self._held)

    @_state.setter
    def _state(self, held: Stream | None) -> None:
        self._held = held
        if held is not None and "jax" in sys.modules and held.backend.library == "jax":
            from ._interop.pytree import register

            register(type(self))  # type: ignore[arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._state = self._held

    def _copy(self, x: Array, for_skipped: float | None = None) -> Array:
        x = x if for_skipped is None else self._fit.features.expanded(x, for_skipped)
        return namespace(x).astype(x, x.dtype, copy=True)

    @property
    def _fit(self) -> Fit:
        """The fit, with the whitening that the parameters now ask for."""
        if (fit := self._state) is None:
            raise NotFittedError(
                "This PCA is not fitted yet. Call fit, or partial_fit with at least 2 "
                "rows in all, first."
            )
        whiten = getattr(self, "whiten", False)
        return fit.with_whitening(whiten, getattr(self, "whiten_ridge", 0.0))

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None and self._state.ready

    @property
    def components_(self) -> Array:
        """Orthonormal axes, shape (k, d). Each one's largest entry is positive.

        Signs may be flipped, as in ``pca.components_[0] *= -1``. The flips last through
        `save`, `to` and `truncate`, and end at the next fit or batch.
        """
        return self._fit.whole_model.components

    @components_.setter
    def components_(self, components: Array) -> None:
        self._state = self._fit.with_components(components)

    @property
    def loadings_(self) -> Array:
        """Components times their standard deviations, shape (d, k).

        With ``scale=True`` these are the correlations of features and scores.
        """
        fit = self._fit
        loadings = fit.features.expanded(fit.model.loadings(), 0.0).mT
        return compact(loadings, loadings.dtype)

    @property
    def mean_(self) -> Array:
        """Each feature's mean, shape (d,). 0 with ``center=False``, NaN if skipped."""
        return self._copy(self._fit.whole_model.mean, math.nan)

    @property
    def scale_(self) -> Array:
        """What each feature is divided by, shape (d,). 1 if unscaled or constant."""
        model = self._fit.whole_model
        return self._copy(
            model.scale if model.own_scale is None else model.own_scale, 1.0
        )

    @property
    def explained_variance_(self) -> Array:
        """The variance along each component, with divisor n - 1, shape (k,)."""
        return self._copy(self._fit.whole_model.variances)

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each component's share of the total variance, shape (k,)."""
        return self._copy(self._fit.whole_model.ratios)

    @property
    def singular_values_(self) -> Array:
        """The singular values of the centred and scaled data, shape (k,)."""
        return self._copy(self._fit.whole_model.singular_values)

    @property
    def noise_variance_(self) -> Array:
        """The discarded variance over d - k, as an array without axes."""
        return self._copy(self._fit.whole_model.noise_variance)

    @property
    def n_components_(self) -> int:
        """The number of components kept, k."""
        return int(self._fit.whole_model.components.shape[-2])

    @property
    def n_samples_(self) -> int:
        """The number of rows of positive weight, n."""
        return self._fit.count

    @property
    def n_features_in_(self) -> int:
        """The number of features, d."""
        return self._fit.features.width

    @property
    def feature_shape_(self) -> tuple[int, ...]:
        """The shape of the feature axes, whose product is d."""
        return self._fit.features.shape

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The column names. Present only after a fit on a data frame."""
        if (names := self._fit.features.names) is None:
            raise AttributeError("feature_names_in_ needs a fit on a data frame.")
        return as_objects(names.original)

    @property
    def solver_(self) -> str:
        """The route: ``"covariance_eigh"``, ``"gram_eigh"`` or ``"krylov"``."""
        return self._fit.whole_model.solver
