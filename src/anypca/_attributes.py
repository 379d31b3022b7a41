"""The fitted attributes of `PCA`, as properties that read its `Fit`."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._labels.names import as_objects
from ._model.assigning import Assigned, assembled
from ._model.entry import entry_points
from ._model.fit import Fit
from ._model.parameters import Parameters
from ._model.stream import Stream, as_fit
from ._model.unknown import NotFittedError, known
from ._platform.backend import namespace
from ._platform.context import outside_inference_mode

# A model's arrays are in the library of its data, which no annotation can know.
Array: TypeAlias = Any


@entry_points
class FittedAttributes:
    _stream: Stream | None = None
    # Assigned arrays wait here while their shapes disagree with the model's.
    _assigned: Assigned | None = None

    def _settings(self) -> Parameters:
        raise NotImplementedError

    @property
    def _feature_weight(self) -> Any:
        return getattr(self, "feature_weight", None)

    @property
    def _state(self) -> Fit | None:
        return None if self._stream is None else as_fit(self._stream)

    @_state.setter
    def _state(self, held: Stream | None) -> None:
        self._stream = held
        vars(self).pop("_assigned", None)
        if held is not None and "jax" in sys.modules and held.backend.library == "jax":
            from ._interop.pytree import register

            register(type(self))  # type: ignore[arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._state = state.get("_stream")
        vars(self).update(state)

    def _assign(self, name: str, given: Any) -> None:
        with outside_inference_mode():
            earlier = self._assigned or Assigned({})
            self._assigned = earlier.with_array(name, given, self._state)
        # A later assignment may mend the shapes. If not, `_fit` raises.
        with suppress(ValueError):
            self._assemble(self._assigned)

    def _assemble(self, assigned: Assigned) -> None:
        with outside_inference_mode():
            settings, weights = self._settings(), self._feature_weight
            self._state = assembled(self._state, settings, weights, assigned)

    def _assignable(self, name: str, field: str) -> Array:
        if self._assigned and name in self._assigned.arrays:
            return self._assigned.arrays[name]
        fit = self._state if self._assigned and self._state else self._fit
        array = known(getattr(fit.whole_model, field))
        return fit.features.expanded(array, math.nan) if name == "mean_" else array

    def _copy(self, x: Array, for_skipped: float | None = None) -> Array:
        if known(x) is None:
            return None
        x = x if for_skipped is None else self._fit.features.expanded(x, for_skipped)
        return namespace(x).astype(x, x.dtype, copy=True)

    @property
    def _fit(self) -> Fit:
        """The fit, with the whitening that the parameters now ask for."""
        if self._assigned:
            self._assemble(self._assigned)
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
        """The principal axes, as orthonormal rows, of shape (k, d).

        Each one's largest entry is positive. You can flip a sign, as in
        ``pca.components_[0] *= -1``, or assign another array. Assigning the leading
        rows truncates the model. Such changes last through `save`, `to` and `truncate`,
        and end at the next fit or batch.
        """
        return self._assignable("components_", "components")

    @components_.setter
    def components_(self, components: Array) -> None:
        solved = self._state.solved if self._state else []
        # After `*=` this is the model's own array, which already has the change.
        if not any(components is model.components for model in solved):
            self._assign("components_", components)

    @property
    def loadings_(self) -> Array:
        """Components times their standard deviations, shape (d, k).

        They are in the data's units, with any feature weights undone. With
        ``scale=True`` they are the correlations of features and scores. You may store
        your own array here, as many scikit-learn programs do, but no method reads or
        saves it.
        """
        own = vars(self)
        return own["loadings_"] if "loadings_" in own else self._fit.loadings()

    @loadings_.setter
    def loadings_(self, loadings: Any) -> None:
        # Many scikit-learn programs store their own loadings here. No method reads
        # them.
        vars(self)["loadings_"] = loadings

    @property
    def mean_(self) -> Array:
        """Each feature's mean, shape (d,). 0 with ``center=False``, NaN if skipped."""
        return self._copy(self._assignable("mean_", "mean"))

    @mean_.setter
    def mean_(self, mean: Array) -> None:
        self._assign("mean_", mean)

    @property
    def scale_(self) -> Array:
        """What each feature is divided by, shape (d,). 1 if unscaled or constant."""
        model = self._fit.whole_model
        return self._copy(model.scale if model.own_scale is None else model.own_scale, 1.0)

    @property
    def explained_variance_(self) -> Array:
        """The variance along each component, with divisor n - 1, shape (k,)."""
        return self._copy(self._assignable("explained_variance_", "variances"))

    @explained_variance_.setter
    def explained_variance_(self, variances: Array) -> None:
        self._assign("explained_variance_", variances)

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
        """The discarded variance over d - k, as a numpy scalar or a 0-d array."""
        variance = self._copy(self._fit.whole_model.noise_variance)
        return variance[()] if isinstance(variance, np.ndarray) else variance

    @property
    def n_components_(self) -> int:
        """The number of components kept, k."""
        return int(self._fit.whole_model.components.shape[-2])

    @property
    def n_samples_(self) -> int:
        """The number of rows of positive weight, n."""
        return int(known(self._fit.count))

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
        return str(known(self._fit.whole_model.solver))
