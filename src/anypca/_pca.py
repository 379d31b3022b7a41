"""The one class: parameters, docstrings and thin methods."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import IO, Any, Literal, Protocol, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ._attributes import Array, FittedAttributes
from ._interop.sklearn import Transformer, defaults_of
from ._interop.transfer import moved
from ._labels.names import Names, as_objects
from ._labels.placement import together
from ._labels.reading import Input, require_width
from ._model import apply, likelihood
from ._model.entry import entry_point, entry_points
from ._model.fit import Fit
from ._model.fitting import fit_at_once, read_to_fit
from ._model.parameters import (
    Normalizer,
    Solver,
    consistent,
    is_count,
    one_of,
    refuse,
    settings_from,
)
from ._model.refit import CHANGEABLE, refit
from ._model.stream import checked_batch, read_batch, with_batch
from ._model.summary import Summary, summarise
from ._platform.backend import is_tensor, namespace, widen
from ._platform.threads import ModelLock
from ._platform.tracing import python_float
from ._solve.settings import Missing, Rule, Settings, Whiten
from ._sources.batches import unpacked, with_progress
from ._sources.values import computed


class StandardArray(Protocol):
    """What the arrays of every standard library have, and frames and files do not."""

    @property
    def mT(self) -> Any: ...
    @property
    def device(self) -> Any: ...


# Other libraries' array types say nothing of their cells, so they can be kept.
ArrayT = TypeVar("ArrayT", bound=StandardArray)
Floats = NDArray[np.floating[Any]]


@entry_points
class PCA(FittedAttributes, Transformer):
    """Principal component analysis, in the library and on the device of its input.

    Below, n is the number of rows, d of features and k of components kept.

    Parameters
    ----------
    n_components : int, float, str or None
        An int from 0 to min(n, d), or None for min(n, d). A float in (0, 1) keeps the
        fewest components that explain more than that share of the variance. ``"mle"``
        (Minka), ``"gavish-donoho"`` and ``"parallel"`` (Horn) estimate how many stand
        above the noise.
    whiten : bool or "zca"
        Give the scores unit variance. A component without variance scores 0, unless
        there is a ridge.
        ``"zca"`` then turns them back to the feature axes, so that `transform` gives
        the layout and names of its input. Changing this or `whiten_ridge` takes effect
        on a fitted model; the other parameters wait for the next fit.
    whiten_ridge : float
        Whitening divides by √(λ + ridge · λ₁), which keeps faint components faint.
    center : bool
        Subtract each feature's mean.
    scale : bool
        Divide each feature by its standard deviation, or by its root mean square
        with ``center=False``.
    sample_axes : int, str or a tuple of either, optional
        The axes, or a DataArray's dimensions, that count rows. The others are the
        features: (0, 1) reads (batch, token, d), and 0 reads (image, height, width).
    feature_weight : array or DataArray, optional
        Multiplies each feature's variance, after any scaling. It broadcasts to
        `feature_shape_`, and 0 skips a feature.
    missing : {"raise", "skip", "impute"}
        Refuse NaN cells; leave out the columns and rows that are wholly NaN; or
        also estimate the PCA of the complete data by EM. That needs an int
        `n_components`, unless d ≤ 256 and n ≥ 10 d.
    half_life : float, optional
        Halve a row's weight for every so many rows of positive weight that come after
        it, so that a stream follows a drift. Each read of such a stream keeps the signs
        nearest to those last read.
    batched : bool
        Fit one PCA for each leading index of (..., n, d) data. Fitted arrays gain
        those leading axes. With `sample_axes`, they are the axes before the first one.
    differentiable : bool
        Let first and second derivatives flow through `fit`.
    svd_solver : str
        ``"auto"``, ``"covariance_eigh"``, ``"gram_eigh"`` or ``"krylov"``; or
        scikit-learn's ``"full"``, ``"arpack"`` or ``"randomized"``. All are equally
        accurate.
    tol : float
        Above 0, the residual, relative to each variance, at which Krylov may stop.
    random_state : int, numpy generator or None
        Seeds the Krylov route's start, and parallel analysis. None is the same as 0.
    n_oversamples : int
        About how many vectors beyond k the Krylov route carries.
    copy, iterated_power, power_iteration_normalizer
        Accepted so that scikit-learn code runs. They have nothing to control: input
        is never written to, and Krylov stops on its residual.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> pca = PCA(0.95)
    >>> pca.fit_transform(load_iris().data).shape
    (150, 2)
    >>> pca.explained_variance_ratio_.round(4)
    array([0.9246, 0.0531])
    """

    def __init__(
        self,
        n_components: int | float | np.number[Any] | Rule | None = None,
        *,
        whiten: Whiten = False,
        whiten_ridge: float = 0.0,
        center: bool = True,
        scale: bool = False,
        sample_axes: int | str | Sequence[int] | Sequence[str] | None = None,
        feature_weight: Any = None,
        missing: Missing = "raise",
        half_life: float | None = None,
        batched: bool = False,
        differentiable: bool = False,
        svd_solver: Solver = "auto",
        tol: float = 0.0,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        n_oversamples: int = 10,
        copy: bool = True,
        iterated_power: int | Literal["auto"] = "auto",
        power_iteration_normalizer: Normalizer = "auto",
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.whiten_ridge = whiten_ridge
        self.center = center
        self.scale = scale
        self.sample_axes = sample_axes
        self.feature_weight = feature_weight
        self.missing = missing
        self.half_life = half_life
        self.batched = batched
        self.differentiable = differentiable
        self.svd_solver = svd_solver
        self.tol = tol
        self.random_state = random_state
        self.n_oversamples = n_oversamples
        self.copy = copy
        self.iterated_power = iterated_power
        self.power_iteration_normalizer = power_iteration_normalizer

    # Fitting

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows of X, starting afresh. A failure leaves an earlier fit whole.

        Parameters
        ----------
        X : shape (n, d)
            An array of any standard library, a list of rows, an eager or lazy frame, a
            column of vectors, a sparse matrix, an array in a file, a Dask collection,
            or an xarray DataArray or Dataset.
        y : ignored
        sample_weight : shape (n,), or that of the sample axes; optional
            Whole weights equal repeated rows, and 0 drops a row. A mask will do.
        """
        self._state = self._fitted(X, sample_weight)[0]
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of rows. The result does not depend on how rows are split.

        This only accumulates; the solve happens when a result is first read.
        Parameters other than the whitening freeze at the first batch. Several threads
        may add batches to one model.

        >>> PCA().partial_fit([[1.0, 2.0]]).partial_fit([[3.0, 6.0]]).mean_
        array([2., 4.])
        """
        stream = self._held
        with together(X):
            settings = stream.settings if stream else self._settings()
            data = read_batch(stream, settings, X)
            settings = self._agreed(settings, data)
            batch = checked_batch(
                stream, settings, self._feature_weight, data, sample_weight
            )
        if batch is not None:
            # Other threads may have added batches while this one was measured.
            with vars(self).setdefault("_lock", ModelLock()):
                self._state = with_batch(self._held, batch)
        return self

    def fit_batches(self, iterable: Iterable[Any], progress: bool = False) -> Self:
        """Call `partial_fit` on each batch, or on the inputs of (inputs, labels).

        A batch may also be a mapping with ``"X"`` and, if wanted, ``"sample_weight"``.
        With `progress`, show a tqdm bar.
        """
        for batch in with_progress(iterable) if progress else iterable:
            X, sample_weight = unpacked(batch)
            self.partial_fit(X, sample_weight=sample_weight)
        return self

    def merge(self, other: PCA) -> Self:
        """A new PCA of the rows of both models, with this one's parameters.

        Only `n_components` and the whitening may differ between the two.
        """
        if not isinstance(other, PCA):
            raise TypeError(f"merge takes another PCA; got {type(other).__name__}.")
        if self._state and other._state:
            return self._holding(self._state.merge(other._state))
        # A model that has seen no rows, such as an empty shard's, adds nothing.
        if self._state:
            self._state.require_mergeable_with(other._settings())
            return self._holding(
                self._state.unshared()
                if self._state.settings.half_life is None
                else replace(self._state, solved=[], last_read=None)
            )
        other._fit.require_mergeable_with(settings := self._settings())
        return self._holding(
            replace(other._fit, settings=settings, solved=[], last_read=None)
        )

    def truncate(self, k: int | np.integer[Any] | None = None) -> Self:
        """A new PCA of the first k components (default: all), without the moments."""
        fit, kept = self._fit, self.n_components_
        if k is not None and not (is_count(k) and k <= kept):
            refuse("k", k, f"an int from 0 to n_components_={kept}")
        count = kept if k is None else int(k)
        twin = self._holding(fit.truncate(count))
        twin.n_components = count
        return twin

    def refit(self, **parameters: Any) -> Self:
        """A new PCA of the same rows with other parameters, without the data.

        It takes `n_components`, `whiten`, `whiten_ridge`, `center`, `scale` and
        `feature_weight`. It works from the kept components where they are enough, and
        otherwise from the moments, which a stream always has.

        >>> stream = PCA(1).fit_batches([[[0, 0], [4, 0]], [[0, 2], [4, 2]]])
        >>> stream.refit(n_components=2).explained_variance_ratio_
        array([0.8, 0.2])
        """
        for name in parameters:
            one_of("A parameter of refit", name, (*CHANGEABLE, "feature_weight"))
        fit, checked = self._fit, settings_from(DEFAULTS | parameters)
        changes = {
            name: getattr(checked, name) for name in CHANGEABLE if name in parameters
        }
        settings, features = consistent(replace(fit.settings, **changes)), fit.features
        if "feature_weight" in parameters:
            features = features.with_weights(parameters["feature_weight"])
        twin = self._holding(refit(fit, settings, features))
        vars(twin).update(
            {name: getattr(settings, name) for name in CHANGEABLE} | parameters
        )
        return twin

    @property
    def _feature_weight(self) -> Any:
        return getattr(self, "feature_weight", None)

    def _fitted(self, X: Any, sample_weight: Any) -> tuple[Fit, Input]:
        with together(X):
            data = read_to_fit(X, settings := self._settings())
            settings = self._agreed(settings, data)
            return fit_at_once(
                settings, self._feature_weight, data, sample_weight
            ), data

    def _agreed(self, settings: Settings, data: Input | None) -> Settings:
        """The settings, checked against the other ranks' if the rows have any."""
        if data is None or data.source.ranks is None:
            return settings
        from ._interop.agreement import agreed

        features = data.features.with_weights(self._feature_weight)
        return agreed(data.source.ranks, settings, features)[0]

    def _read(self, X: Any, *, masks_allowed: bool = False) -> tuple[Fit, Input]:
        return (fit := self._fit), apply.read(fit, X, masks_allowed=masks_allowed)

    def _own_parameters(self) -> dict[str, Any]:
        """PCA's, which a subclass may have fixed or left at their defaults."""
        return {name: getattr(self, name, x) for name, x in DEFAULTS.items()}

    def _settings(self) -> Settings:
        return settings_from(self._own_parameters())

    def _holding(self, fit: Fit | None) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        for name in ("_lock", "loadings_"):
            vars(twin).pop(name, None)
        twin._state = fit
        return twin

    @entry_point
    def __copy__(self) -> Self:
        twin = self._holding(self._state and self._state.unshared())
        own = vars(self).keys() & {"_assigned", "loadings_"}
        vars(twin).update({name: vars(self)[name] for name in own})
        return twin

    # Projecting

    @overload
    def transform(self, X: NDArray[Any]) -> Floats: ...
    @overload
    def transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def transform(self, X: Any) -> Any: ...
    def transform(self, X: Any) -> Any:
        """Project rows (..., d) on the components, giving scores (..., k)."""
        fit, data = self._read(X)
        return self._scores_as_asked(apply.transform(fit, data), fit, data)

    @overload
    def fit_transform(
        self, X: NDArray[Any], y: Any = None, sample_weight: Any = None
    ) -> Floats: ...
    @overload
    def fit_transform(
        self, X: ArrayT, y: Any = None, sample_weight: Any = None
    ) -> ArrayT: ...
    @overload
    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None
    ) -> Any: ...
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Like ``fit(X).transform(X)``, but a row of weight 0 may hold NaN."""
        fit, data = self._fitted(X, sample_weight)
        scores = self._scores_as_asked(
            apply.transform(fit, data, sample_weight), fit, data
        )
        self._state = fit
        return scores

    @overload
    def inverse_transform(self, X: NDArray[Any]) -> Floats: ...
    @overload
    def inverse_transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def inverse_transform(self, X: Any) -> Any: ...
    def inverse_transform(self, X: Any) -> Any:
        """Rebuild rows (..., d) from scores (..., k).

        Scores with this class's labels (``pca0``, ..., or a ``component`` coordinate)
        may be any of the components, in any order. The others count as 0.
        """
        return apply.inverse_transform(
            self._fit, X, self._score_names(self.n_components_)
        )

    def impute(self, X: Any) -> Array:
        """X with each NaN replaced by its expected value, given the rest of its row."""
        fit, data = self._read(X, masks_allowed=True)
        return self._data_as_asked(apply.impute(fit, data), fit, data)

    def residuals(self, X: Any) -> Array:
        """X less its reconstruction from the kept components, in X's own layout."""
        fit, data = self._read(X)
        return self._data_as_asked(apply.residuals(fit, data), fit, data)

    def affine(self) -> tuple[Array, Array]:
        """`(weight, bias)`, with ``transform(X) ≈ X @ weight.T + bias`` for flat rows.

        That form loses digits where the mean dwarfs the spread.
        """
        return apply.affine(self._fit)

    def label(self, values: Any, axis: int | None = None) -> Any:
        """Give the axis of length d the features' shape and labels.

        The result is a DataArray or a frame if the fit saw one, and a reshape
        otherwise. Skipped features are NaN. A square array needs `axis`.

        >>> images = np.random.default_rng(0).normal(size=(20, 3, 4))
        >>> pca = PCA(2, sample_axes=0).fit(images)
        >>> pca.label(pca.components_).shape
        (2, 3, 4)
        """
        names = self._score_names(self.n_components_)
        return self._fit.features.label(values, axis, names)

    def get_feature_names_out(
        self, input_features: Sequence[Any] | NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Names for the scores: ``pca0``, ``pca1``, ..., or with ZCA the input's."""
        fit, features = self._fit, self._fit.features
        if input_features is not None:
            require_width(len(input_features), features.width, "input_features")
            # scikit-learn makes up names of its own for labels that are not text.
            if features.names and all(
                isinstance(x, str) for x in features.names.original
            ):
                features.names.require_same(Names(input_features))
            if fit.settings.whiten == "zca":
                return np.array(input_features, dtype=object)
        zca = fit.settings.whiten == "zca"
        return as_objects(
            features.all_names() if zca else self._score_names(self.n_components_)
        )

    # Likelihood

    def score_samples(self, X: Any) -> Array:
        """The log-likelihood of each row under probabilistic PCA, shape (...,)."""
        return apply.log_density(*self._read(X))

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows."""
        fit, data = self._read(X)
        scores = computed(apply.log_density.flat(fit, data))
        if 0 in scores.shape and data.source.ranks is None:
            raise ValueError("X has no rows, and a mean needs at least one.")
        xp = namespace(scores)
        scored = ~xp.isnan(scores)  # a skipped row has no score
        total = xp.sum(xp.where(scored, widen(scores), 0.0))
        sums = xp.stack([total, xp.sum(xp.astype(scored, total.dtype))])
        sums = sums if data.source.ranks is None else data.source.ranks.reduce(sums)
        return python_float(sums[0] / sums[1])

    def get_covariance(self) -> Array:
        """The model's covariance in the data's own units, shape (d, d)."""
        return apply.matrix(self._fit, likelihood.covariance)

    def get_precision(self) -> Array:
        """The pseudo-inverse of `get_covariance`, shape (d, d)."""
        return apply.matrix(self._fit, likelihood.precision)

    # Reading a model

    def summary(self) -> Summary:
        """A table of each component's size and leading features."""
        return summarise(self._fit)

    def hotelling_t2(self, X: Any) -> Array:
        """Each row's squared distance within the components, in standard deviations."""
        return apply.hotelling_t2(*self._read(X))

    def q_residuals(self, X: Any) -> Array:
        """Each row's squared distance from the components, after any scaling."""
        return apply.q_residuals(*self._read(X))

    def outliers(self, X: Any, alpha: float = 0.01) -> Array:
        """Flag the rows whose T² or Q is too large. Needs scipy.

        `alpha` is the share of new Gaussian rows that the two tests flag together.
        """
        fit, data = self._read(X)
        found = apply.against_limits(fit, alpha).flat(fit, data)
        return data.samples.wrap(apply.flags(found))

    # Moving and keeping

    def to(self, namespace: Any, device: Any = None, dtype: Any = None) -> Self:
        """A new PCA in another library, on another device or of another type.

        Parameters
        ----------
        namespace : module
            Such as ``numpy``, ``torch`` or ``jax.numpy``.
        device : optional
            By default, that library's default device. With one of JAX's shardings, the
            model is replicated over its devices.
        dtype : float32 or float64, optional
            By default the model's own, or float32 on a device without float64.
        """
        return self._holding(moved(self._fit, namespace, device, dtype))

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the model as ``.npz``: atomically to this very path, or to a file."""
        from ._interop import saved

        saved.write(path, type(self), self._saved())

    def state_dict(self) -> dict[str, Any]:
        """The whole model or stream, for a checkpoint.

        Returns
        -------
        dict
            Copies of its arrays, in their own library, and one string. A torch model's
            passes ``torch.load(weights_only=True)``.
        """
        from ._interop.state import state_of

        return state_of(type(self), self._saved())

    def load_state_dict(self, state: Mapping[str, Any]) -> Self:
        """Take on a model or stream, with its parameters. A failure changes nothing.

        Parameters
        ----------
        state : dict
            From `state_dict`. The model will be in the library and on the device of
            its arrays.
        """
        from ._interop.state import from_state

        fit, parameters, output = from_state(type(self), state)
        vars(self).update(parameters, _output=output)
        self._state = fit
        return self

    def _saved(self) -> Any:
        from ._interop.saved import Saved

        parameters = self._own_parameters() | self.get_params()
        return Saved(self._fit, parameters, self._output)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes]) -> Self:
        """Read a model that `save` wrote, into numpy. No code in the file is run."""
        from ._interop import saved

        fit, parameters, output = saved.read(path, cls)
        taken = defaults_of(cls).keys() & parameters.keys()
        pca = cls(**{name: parameters.pop(name) for name in taken})
        vars(pca).update(parameters, _held=fit, _output=output)
        return pca

    def as_torch_module(self) -> Any:
        """`transform` as an `anypca.nn.Projection`, with the model in buffers."""
        from ._interop.torch_state import state_of
        from .nn import Projection

        tensors = self if is_tensor(self.mean_) else self.to(import_module("torch"))
        return Projection(state_of(tensors._fit))


DEFAULTS = defaults_of(PCA)
