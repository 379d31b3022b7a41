"""The fitted attributes of `PCA`, and the one function that changes its state."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._labels.names import as_objects
from ._model.edits import value_of
from ._model.entry import entry_points
from ._model.fit import Fit
from ._model.parameters import Parameters
from ._model.state import State
from ._model.unknown import known
from ._platform.context import computing_on, outside_inference_mode, own_copy
from ._platform.threads import ModelLock

# A model's arrays are in the library of its data, which no annotation can know.
Array: TypeAlias = Any


def _editable(name: str, doc: str) -> Any:
    """Make the property of an array that users may write to or assign."""

    def read(pca: FittedAttributes) -> Array:
        return pca._attribute(name)

    def assign(pca: FittedAttributes, given: Any) -> None:
        pca._assign(name, given)

    read.__doc__ = doc
    return property(read, assign)


@entry_points
class FittedAttributes:
    _state = State()

    def _settings(self) -> Parameters:
        raise NotImplementedError

    @property
    def _feature_weight(self) -> Any:
        return getattr(self, "feature_weight", None)

    def _update(self, change: Callable[[State], State]) -> State:
        """Replace the state by a function of it. If that raises, the state stays as it was."""
        lock = vars(self).get("_lock") or vars(self).setdefault("_lock", ModelLock())
        with lock():
            self._state = state = change(self._state)
        if "jax" in sys.modules and state.backend.library == "jax":
            from ._interop.pytree import register

            register(type(self))  # type: ignore[arg-type]
        return state

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._update(lambda state: state)

    def _assembled(self, state: State) -> State:
        with computing_on(state.backend), outside_inference_mode():
            return state.assembled(self._settings(), self._feature_weight)

    def _assign(self, name: str, given: Any) -> None:
        def change(state: State) -> State:
            with outside_inference_mode():
                state = state.after_assigning(name, given)
            # A later assignment may mend the shapes. If none does, using the model raises.
            with suppress(ValueError):
                state = self._assembled(state) if state.pending else state
            return state

        self._update(change)

    def _attribute(self, name: str) -> Array:
        state = self._state
        if name not in state.overlay:
            base = self._readable
            if base.backend.uses_jit:  # Its arrays cannot be written to, and may be traced.
                return own_copy(known(value_of(base, name)))
            state = self._update(lambda state: state.after_reading(name))
        value = state.overlay[name]
        return value[()] if isinstance(value, np.ndarray) and not value.ndim else value

    @property
    def _whole_state(self) -> State:
        """The state, with no array pending. It raises if their shapes disagree."""
        return self._update(self._assembled) if self._state.pending else self._state

    def _whitening(self, fit: Fit) -> Fit:
        """Give a fit the whitening that the parameters now ask for."""
        whiten = getattr(self, "whiten", False)
        return fit.with_whitening(whiten, getattr(self, "whiten_ridge", 0.0))

    @property
    def _fit(self) -> Fit:
        """The fit with its edits, for anything that pairs components with their variances."""
        return self._whitening(self._whole_state.consistent())

    @property
    def _projecting_fit(self) -> Fit:
        """The fit with its edits taken as they are, which reads no value unless it imputes."""
        fit = self._whole_state.projecting()
        return self._fit if fit.settings.missing == "impute" else self._whitening(fit)

    @property
    def _base(self) -> Fit:
        """The fit without the overlay, for what no edit in place can change."""
        return self._whitening(self._whole_state.require_base())

    @property
    def _readable(self) -> Fit:
        """The same, also while assigned arrays wait, so that attributes read as they were."""
        return self._state.base or self._base

    @property
    def _count(self) -> int:
        """The number of components, whatever was assigned to `n_components_`."""
        return int(self._base.whole_model.components.shape[-2])

    def __sklearn_is_fitted__(self) -> bool:
        return (base := self._state.base) is not None and base.ready

    components_ = _editable(
        "components_",
        """The principal axes, as orthonormal rows, of shape (k, d).

        Each one's largest entry is positive. You can flip a sign, as in
        ``pca.components_[0] *= -1``, or assign another array. Assigning the leading rows truncates
        the model. Such edits last through `save`, `to` and `truncate`, and end at the next fit or
        batch.
        """,
    )
    mean_ = _editable(
        "mean_", "Each feature's mean, shape (d,). 0 with ``center=False``, NaN if skipped."
    )
    explained_variance_ = _editable(
        "explained_variance_", "The variance along each component, with divisor n - 1, shape (k,)."
    )
    explained_variance_ratio_ = _editable(
        "explained_variance_ratio_", "Each component's share of the total variance, shape (k,)."
    )
    singular_values_ = _editable(
        "singular_values_", "The singular values of the centred and scaled data, shape (k,)."
    )
    noise_variance_ = _editable(
        "noise_variance_", "The discarded variance over d - k, as a numpy scalar or a 0-d array."
    )

    @property
    def loadings_(self) -> Array:
        """Components times their standard deviations, shape (d, k).

        They are in the data's units, with any feature weights undone. With ``scale=True`` they are
        the correlations of features and scores. You may store your own array here, as many
        scikit-learn programs do, but no method reads or saves it. Plots and `rotate` raise while it
        differs from the true loadings.
        """
        if (state := self._state).backend.uses_jit:
            return state.after_reading_loadings().overlay["loadings_"]
        return self._update(State.after_reading_loadings).overlay["loadings_"]

    @loadings_.setter
    def loadings_(self, loadings: Any) -> None:
        self._assign("loadings_", loadings)

    @property
    def scale_(self) -> Array:
        """What each feature is divided by, shape (d,). 1 if unscaled or constant. Read-only."""
        base = self._readable
        model = base.whole_model
        own = model.scale if model.own_scale is None else model.own_scale
        scale = own_copy(base.features.expanded(own, 1.0))
        if isinstance(scale, np.ndarray):
            scale.flags.writeable = False
        return scale

    @property
    def n_components_(self) -> int:
        """The number of components kept, k."""
        state = self._state
        if "n_components_" in state.overlay:
            return int(state.overlay["n_components_"])
        return int(self._readable.whole_model.components.shape[-2])

    @n_components_.setter
    def n_components_(self, count: int) -> None:
        self._assign("n_components_", count)

    @property
    def n_samples_(self) -> int:
        """The number of rows of positive weight, n."""
        return int(known(self._readable.count))

    @property
    def n_features_in_(self) -> int:
        """The number of features, d."""
        return self._readable.features.width

    @property
    def feature_shape_(self) -> tuple[int, ...]:
        """The shape of the feature axes, whose product is d."""
        return self._readable.features.shape

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The column names. Present only after a fit on a data frame."""
        if (names := self._readable.features.names) is None:
            raise AttributeError("feature_names_in_ needs a fit on a data frame.")
        return as_objects(names.original)

    @property
    def solver_(self) -> str:
        """The route: ``"covariance_eigh"``, ``"gram_eigh"`` or ``"krylov"``."""
        return str(known(self._readable.whole_model.solver))
