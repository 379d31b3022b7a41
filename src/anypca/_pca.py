"""The `PCA` class. Its methods are thin, and the work is in `_model`.

Modules that few programs need are imported by the methods that use them, which keeps
`import anypca` quick.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import IO, Any, Literal, Protocol, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ._attributes import Array, FittedAttributes
from ._interop.sklearn import Transformer, defaults_of
from ._labels.names import Names, as_objects
from ._labels.reading import Input
from ._labels.samples import is_dtensor, raising_on_all_ranks
from ._model import apply
from ._model.entry import entry_point, entry_points
from ._model.fit import Fit
from ._model.fitting import fit_at_once, fit_in_float64, read_training_data
from ._model.parameters import (
    Missing,
    Normalizer,
    Parameters,
    Solver,
    consistent,
    one_of,
    settings_from,
)
from ._model.refit import CHANGEABLE, in_step_with, refit, with_parameters
from ._model.state import Snapshot, State
from ._model.stream import checked_batch, ordinary_batch, read_batch, with_batch
from ._model.summary import Summary, summarise
from ._platform.arrays import is_plain_tensor
from ._platform.context import has_hidden_float64
from ._platform.namespaces import is_compiling
from ._platform.releases import optional
from ._platform.threads import ModelLock
from ._solve.checks import is_count, raise_bad_parameter, require_width
from ._solve.fit import same_threads
from ._solve.settings import Rule, Whiten
from ._sources.batches import checked_batches, unpacked
from ._statistics import likelihood


class StandardArray(Protocol):
    """Matches the arrays of every standard library, and not frames or files."""

    @property
    def mT(self) -> Any: ...
    @property
    def device(self) -> Any: ...


# Other libraries' array types name no dtype, so a result can keep its input's type.
ArrayT = TypeVar("ArrayT", bound=StandardArray)
Floats = NDArray[np.floating[Any]]


@entry_points
class PCA(FittedAttributes, Transformer):
    """Principal component analysis, in the library and on the device of its input.

    It takes scikit-learn's arguments, and is as accurate as an SVD with every solver.
    Below, n is the number of rows, d of features and k of components kept.

    Parameters
    ----------
    n_components : int, float, str or None, default=None
        How many components to keep. An int gives that many, from 0 to min(n, d), and
        None gives min(n, d). A float between 0 and 1 keeps the fewest that explain more
        than that share of the variance. ``"mle"`` (Minka), ``"gavish-donoho"`` and
        ``"parallel"`` (Horn) estimate how many stand above the noise.
    whiten : bool or "zca", default=False
        Scale the scores to unit variance. A component without variance scores 0, unless
        there is a ridge. ``"zca"`` then rotates the scores back to the feature axes, so
        that `transform` gives the shape and names of its input. Changing this or
        `whiten_ridge` affects a fitted model at once. All other parameters wait for the
        next fit.
    whiten_ridge : float, default=0.0
        Whitening divides a score of variance λ by √(λ + whiten_ridge · λ₁), where λ₁ is
        the largest variance. This keeps faint components from being amplified.
    center : bool, default=True
        Subtract each feature's mean.
    scale : bool, default=False
        Divide each feature by its standard deviation, or by its root mean square with
        ``center=False``. Use it where the features have different units.
    sample_axes : int, str or a tuple of either, optional
        For data with more than two axes: the axes, or xarray dimensions, that count
        rows. The others are the features. For example, (0, 1) reads (batch, token, d),
        and 0 reads (image, height, width).
    feature_weight : array, Series, DataArray or Dataset, optional
        Multiplies each feature's variance, after any scaling. It must broadcast to
        `feature_shape_`. A weight of 0 leaves the feature out, as ``missing="skip"`` does
        an empty one.
    missing : {"raise", "skip", "impute"}, default="raise"
        What to do with NaN. ``"raise"`` refuses it. ``"skip"`` leaves out the rows and
        the features that are NaN throughout, and refuses any other. ``"impute"`` leaves
        out the same, and estimates the PCA of the complete data by EM. That needs an
        int `n_components`, unless d ≤ 256 and n ≥ 10 d.
    half_life : float, optional
        Lets a stream follow a drift. A row's weight halves for every `half_life` rows
        of positive weight that come after it. The components then keep the signs that
        are nearest to those last read.
    batched : bool, default=False
        Fit a separate PCA to each matrix of a stack of shape (..., n, d). The fitted
        arrays gain those leading axes. With `sample_axes`, the stack's axes are those
        before the first sample axis.
    differentiable : bool, default=False
        Let first and second derivatives flow through `fit`, in torch or JAX.
    svd_solver : str, default="auto"
        ``"auto"`` picks the cheapest route. ``"covariance_eigh"``, ``"gram_eigh"`` and
        ``"krylov"`` name one. scikit-learn's ``"full"`` is the cheaper of the first
        two, and its ``"arpack"`` and ``"randomized"`` are the third. All are equally
        accurate.
    tol : float, default=0.0
        Lets the Krylov route stop early, once each residual is below `tol` times its
        variance. The default gives the full accuracy.
    random_state : int, numpy generator or None, default=None
        Seeds the Krylov route's start, and parallel analysis. None is the same as 0, so
        every fit is repeatable.
    n_oversamples : int, default=10
        About how many eigenvectors beyond k the Krylov route works with.
    copy : bool, default=True
        Ignored, since input is never written to.
    iterated_power : int or "auto", default="auto"
        Ignored, since the Krylov route stops when it has converged.
    power_iteration_normalizer : str, default="auto"
        Ignored. These three are accepted so that scikit-learn programs run.

    Attributes
    ----------
    components_ : array of shape (k, d)
        The principal axes, as orthonormal rows, by falling variance.
    explained_variance_ : array of shape (k,)
        The variance along each component.
    explained_variance_ratio_ : array of shape (k,)
        Each component's share of the total variance.
    singular_values_ : array of shape (k,)
        The singular values of the centred and scaled data.
    loadings_ : array of shape (d, k)
        The components times their standard deviations, without any feature weights.
    mean_ : array of shape (d,)
        Each feature's mean.
    scale_ : array of shape (d,)
        What each feature is divided by.
    noise_variance_ : scalar
        The mean variance in the d - k discarded directions.
    n_components_ : int
        The number of components kept, k.
    n_samples_ : int
        The number of rows of positive weight, n.
    n_features_in_ : int
        The number of features, d.
    feature_shape_ : tuple of int
        The shape of the feature axes, whose product is d.
    feature_names_in_ : numpy array of shape (d,)
        The column names. It exists only after a fit on a data frame.
    solver_ : str
        The route that the fit took.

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
        """Fit to the rows of X, replacing any earlier fit.

        If it raises, the model is left as it was.

        Parameters
        ----------
        X : array-like of shape (n, d)
            An array of any standard library, a list of rows, an eager or lazy data
            frame, a column of vectors, a sparse matrix, an array in a file, a Dask
            collection, or xarray data. More axes need `sample_axes` or `batched`.
        y : ignored
            Accepted for scikit-learn's pipelines.
        sample_weight : array-like of shape (n,), optional
            An integer weight m is the same as repeating the row m times, and 0 drops
            the row. A boolean mask selects rows. With `sample_axes`, the weights have
            the shape of those axes. Rules for k and outlier tests count (Σw)²/Σw² rows.

        Returns
        -------
        PCA
            This model.

        Examples
        --------
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).components_
        array([[0.6, 0.8]])
        """
        with raising_on_all_ranks(X):
            fit = self._fitted(X, *self._training_data(X), sample_weight)
        self._update(lambda _: State(fit))
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of rows to the fit.

        The result does not depend on how the rows are split into batches. This only
        adds up their mean and covariance, and the components are computed when they are
        first needed. A change of `n_components`, `center`, `scale` or the whitening takes effect
        with the next batch, and any other makes it raise. Several threads may add batches to one
        model.

        Parameters
        ----------
        X : array-like of shape (m, d)
            Any number of rows, in any form that `fit` takes. d is at most 32,768, and past
            20,000 needs an int `n_components`.
        y : ignored
            Accepted for scikit-learn's pipelines.
        sample_weight : array-like of shape (m,), optional
            As in `fit`.

        Returns
        -------
        PCA
            This model.

        Examples
        --------
        >>> PCA().partial_fit([[1.0, 2.0]]).partial_fit([[3.0, 6.0]]).mean_
        array([2., 4.])
        """
        before, weights = self._state, self._feature_weight
        stream, seeded = before.rows, not hasattr(getattr(self, "random_state", None), "bytes")
        with raising_on_all_ranks(X):
            settings = self._settings()
            in_step = partial(
                in_step_with, settings=settings, feature_weight=weights, seeded=seeded
            )
            is_plain = sample_weight is weights is None
            batch: Any = ordinary_batch(stream, settings, X) if is_plain else None
            if batch is None:
                if before.edited:
                    before.require_rows("partial_fit")
                stream = in_step(stream)
                settings = stream.settings if stream else settings
                data = read_batch(stream, settings, X)
                settings = self._checked_across_ranks(settings, data, sample_weight)
                batch = checked_batch(stream, settings, weights, data, sample_weight)

        def with_the_batch(state: State) -> State:
            # Other threads may have added batches while this one was measured.
            rows = stream if state.rows is before.rows else in_step(state.rows)
            return State(with_batch(rows, batch))

        if batch is not None:
            self._update(with_the_batch)
        return self

    def fit_batches(self, iterable: Iterable[Any], progress: bool = False) -> Self:
        """Call `partial_fit` on each batch, adding to any rows seen so far.

        If a batch raises, those before it are kept.

        Parameters
        ----------
        iterable : iterable
            Batches, as from a torch ``DataLoader``. Each is rows of shape (m, d), an
            ``(inputs, labels)`` pair, or a mapping with the key ``"X"`` and optionally
            ``"sample_weight"``.
        progress : bool, default=False
            Show a progress bar, which needs tqdm.

        Returns
        -------
        PCA
            This model.

        Examples
        --------
        >>> PCA(1).fit_batches(np.ones((10, 3)) * i for i in range(5)).n_samples_
        50
        """
        for batch in checked_batches(iterable, progress):
            X, sample_weight = unpacked(batch)
            self.partial_fit(X, sample_weight=sample_weight)
        return self

    def merge(self, other: PCA) -> Self:
        """Combine two models that have seen different rows.

        Both need their covariance matrix, which a stream always keeps. `fit` keeps it
        if d ≤ 256 and n ≥ d.

        Parameters
        ----------
        other : PCA
            A model of the same features. Only its `n_components` and its whitening may
            differ from this one's.

        Returns
        -------
        PCA
            A new model of the rows of both, with this one's parameters and none of their edits.

        Examples
        --------
        >>> first, second = PCA().partial_fit([[0, 0]]), PCA().partial_fit([[2, 4]])
        >>> first.merge(second).mean_
        array([1., 2.])
        """
        if not isinstance(other, PCA):
            raise TypeError(f"merge takes another PCA; got {type(other).__name__}.")
        ours, theirs = self._fit_of_rows("merge"), other._fit_of_rows("merge")
        ours, theirs = (
            fit and with_parameters(fit, x._settings())
            for x, fit in ((self, ours), (other, theirs))
        )
        if ours and theirs:
            merged = ours.merge(theirs)
            merged.features.require_labels_of(self._feature_weight, ours.features)
            merged.features.require_labels_of(other._feature_weight, theirs.features)
            return self._twin(State(merged))
        # A model that has seen no rows, such as an empty shard's, adds nothing.
        fit, empty = (ours, other) if ours else (theirs or other._base, self)
        fit.require_mergeable_with(empty._settings())
        fit.features.require_weights(empty._feature_weight)
        if not ours or fit.settings.half_life is not None:
            settings = fit.settings if ours else self._settings()
            fit = replace(fit, settings=settings, solved=[], last_read=None)
        return self._twin(State(fit))

    def truncate(self, k: int | np.integer[Any] | None = None) -> Self:
        """Keep only the leading components.

        Parameters
        ----------
        k : int, optional
            How many to keep, from 0 to `n_components_`. By default, all.

        Returns
        -------
        PCA
            A new model. It has no d×d covariance matrix, so it is small and cannot take
            more rows.
        """
        kept = self._count
        if k is not None and not (is_count(k) and k <= kept):
            raise_bad_parameter("k", k, f"an int from 0 to n_components_={kept}")
        count = kept if k is None else int(k)
        new = self._twin(self._snapshot().truncate(count).state())
        new.n_components = count
        return new

    def refit(self, **parameters: Any) -> Self:
        """Get the fit of the same rows with other parameters, without the data.

        It uses the kept components if they are enough. Otherwise it needs the
        covariance matrix, which a stream always keeps. `fit` keeps it if d ≤ 256 and
        n ≥ d.

        Parameters
        ----------
        **parameters
            New values for any of `n_components`, `whiten`, `whiten_ridge`, `center`,
            `scale` and `feature_weight`.

        Returns
        -------
        PCA
            A new model.

        Examples
        --------
        >>> stream = PCA(1).fit_batches([[[0, 0], [4, 0]], [[0, 2], [4, 2]]])
        >>> stream.refit(n_components=2).explained_variance_ratio_
        array([0.8, 0.2])
        """
        for name in parameters:
            one_of("A parameter of refit", name, (*CHANGEABLE, "feature_weight"))
        fit = self._whitening(self._fit_of_rows("refit") or self._base)
        checked = settings_from(DEFAULTS | parameters)
        changes = {name: getattr(checked, name) for name in CHANGEABLE if name in parameters}
        settings, features = consistent(replace(fit.settings, **changes)), fit.features
        if "feature_weight" in parameters:
            features = features.with_weights(parameters["feature_weight"])
        new = self._twin(State(refit(fit, settings, features, "n_components" in parameters)))
        vars(new).update(parameters)
        return new

    def _training_data(self, X: Any) -> tuple[Input, Parameters]:
        return read_training_data(X, settings := self._settings()), settings

    def _fitted(self, X: Any, data: Input, settings: Parameters, sample_weight: Any) -> Fit:
        if data.source.ranks is not None:
            settings = self._checked_across_ranks(settings, data, sample_weight)
        backend = data.source.backend
        if backend.uses_jit and has_hidden_float64(backend, data.source.storage, sample_weight):
            return fit_in_float64(settings, self._feature_weight, X, sample_weight, backend)
        return fit_at_once(settings, self._feature_weight, data, sample_weight)

    def _checked_across_ranks(
        self, settings: Parameters, data: Input | None, weights: Any
    ) -> Parameters:
        """Check the settings against the other ranks', if the rows are a DTensor's."""
        if data is None or data.source.ranks is None:
            return settings
        from ._interop.agreement import agree_across_ranks

        features = data.features.with_weights(self._feature_weight)
        own = "none" if weights is None else "a DTensor" if is_dtensor(weights) else "an array"
        settings, _, first = agree_across_ranks(data.source.ranks, settings, features, own)
        if own != first:
            raise ValueError(f"All ranks need one kind of sample_weight; got {first} and {own}.")
        return settings

    def _read(self, X: Any, *, masks_allowed: bool = False) -> tuple[Fit, Input]:
        return (fit := self._fit), apply.read(fit, X, masks_allowed=masks_allowed)

    def _own_parameters(self) -> dict[str, Any]:
        """Return PCA's parameters, including any that a subclass does not take."""
        found = map(getattr, repeat(self), DEFAULTS, DEFAULTS.values())
        return dict(zip(DEFAULTS, found, strict=True))

    def _settings(self) -> Parameters:
        return settings_from(self._own_parameters())

    def _fit_of_rows(self, purpose: str) -> Fit | None:
        (state := self._state).require_rows(purpose)
        return state.fit

    def _snapshot(self) -> Snapshot:
        return self._whole_state.snapshot()

    def _twin(self, state: State) -> Self:
        """Make a model with the same parameters, and another state."""
        new = object.__new__(type(self))
        vars(new).update(vars(self), _lock=ModelLock())
        new._update(lambda _: state)
        return new

    @entry_point
    def __copy__(self) -> Self:
        return self._twin(self._state.copy())

    @entry_point
    def _repr_html_(self) -> str:
        from ._interop.notebook import model_html

        return model_html(repr(self), self.get_params(), self._state, lambda: self._fit)

    # Projecting

    @overload
    def transform(self, X: NDArray[Any]) -> Floats: ...
    @overload
    def transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def transform(self, X: Any) -> Any: ...
    def transform(self, X: Any) -> Any:
        """Project rows on the components.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Rows in any form that `fit` takes, in the model's library and on its device.
            Any column names must match the fit's. With `sample_axes`, X has the layout
            of the fit.

        Returns
        -------
        array of shape (..., k)
            The scores, in the library of X. Frames and files give numpy arrays, unless
            `set_output` asks for a frame. With ``whiten="zca"``, the result has the
            shape of X.

        Examples
        --------
        >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> pca.transform([[9, 12]])
        array([[10.]])
        """
        if is_compiling() and is_plain_tensor(X):
            from .nn import _transform_in_graph

            return _transform_in_graph(self, X)
        return self._transform(X)

    @entry_point
    def _transform(self, X: Any) -> Any:
        scores = apply.scores_if_ordinary(fit := self._projecting_fit, X)
        if scores is not None and self._asked_library(scores) is None:
            return scores
        data = apply.read(fit, X)
        return self._scores_as_asked(
            apply.transform(fit, data) if scores is None else scores, fit, data
        )

    @overload
    def fit_transform(
        self, X: NDArray[Any], y: Any = None, sample_weight: Any = None
    ) -> Floats: ...
    @overload
    def fit_transform(self, X: ArrayT, y: Any = None, sample_weight: Any = None) -> ArrayT: ...
    @overload
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any: ...
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit to the rows of X, and return their scores.

        Parameters
        ----------
        X : array-like of shape (n, d)
            As in `fit`.
        y : ignored
            Accepted for scikit-learn's pipelines.
        sample_weight : array-like of shape (n,), optional
            As in `fit`. A row of weight 0 may hold NaN, and then scores NaN.

        Returns
        -------
        array of shape (n, k)
            The scores, as from `transform`.
        """
        with raising_on_all_ranks(X):
            data, settings = self._training_data(X)
            with same_threads(data.source):
                fit = self._fitted(X, data, settings, sample_weight)
                scores = apply.scores_if_ordinary(fit, X) if sample_weight is None else None
                if scores is None:
                    scores = apply.transform(fit, data, sample_weight, were_fitted=True)
        scores = self._scores_as_asked(scores, fit, data)
        self._update(lambda _: State(fit))
        return scores

    @overload
    def inverse_transform(self, X: NDArray[Any]) -> Floats: ...
    @overload
    def inverse_transform(self, X: ArrayT) -> ArrayT: ...
    @overload
    def inverse_transform(self, X: Any) -> Any: ...
    def inverse_transform(self, X: Any) -> Any:
        """Rebuild rows from their scores, undoing any whitening and scaling.

        Parameters
        ----------
        X : array-like of shape (..., k)
            Scores. If they have this model's labels (columns ``pca0``, ``pca1``, ...,
            or a ``component`` coordinate), they may be any of the components in any
            order, and the others count as 0.

        Returns
        -------
        array of shape (..., d)
            Rows in the data's units, and in the layout of the fit. Skipped features are
            NaN.

        Examples
        --------
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).inverse_transform([[10]])
        array([[ 9., 12.]])
        """
        return apply.inverse_transform(self._projecting_fit, X, self._score_names(self._count))

    def impute(self, X: Any) -> Array:
        """Replace each NaN by its expected value, given the rest of its row.

        This works with any fitted model, whatever its `missing`.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Rows, which may have NaN or masked values.

        Returns
        -------
        array of the shape of X
            A filled copy. A skipped feature, such as one with a `feature_weight` of 0,
            stays as it is, with any NaN, since the model knows nothing about it.

        Examples
        --------
        >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> pca.impute([[9, np.nan]]).round(3)
        array([[ 9., 12.]])
        """
        fit, data = self._read(X, masks_allowed=True)
        return self._data_as_asked(apply.impute(fit, data), fit, data)

    def residuals(self, X: Any) -> Array:
        """Subtract from each row what the kept components can rebuild of it.

        Parameters
        ----------
        X : array-like of shape (..., d)
            As in `transform`.

        Returns
        -------
        array of the shape of X
            ``X - inverse_transform(transform(X))``, in the data's units.
        """
        fit, data = self._read(X)
        return self._data_as_asked(apply.residuals(fit, data), fit, data)

    def affine(self) -> tuple[Array, Array]:
        """Express `transform` as ``X @ weight.T + bias``, as a linear layer needs.

        This form is less accurate than `transform` where the mean is far larger than
        the spread.

        Returns
        -------
        weight : array of shape (k, d)
            The components, with any scaling and whitening applied. For ZCA, k is d.
        bias : array of shape (k,)
            The scores of a row of zeros.
        """
        return apply.affine(self._projecting_fit)

    def label(self, values: Any, axis: int | None = None) -> Any:
        """Give an axis of length d the features' original shape and labels.

        Fitted arrays are flat and unlabelled. This turns a component back into an
        image, a map or a named column.

        Parameters
        ----------
        values : array of shape (..., d, ...)
            Such as `components_`, `loadings_` or `mean_`.
        axis : int, optional
            The axis that holds the features. It is needed only if several have length
            d.

        Returns
        -------
        array, data frame, Series, DataArray or Dataset
            It has labels if the fit's input had, and is otherwise only reshaped.
            Skipped features are NaN.

        Examples
        --------
        >>> images = np.random.default_rng(0).normal(size=(20, 3, 4))
        >>> pca = PCA(2, sample_axes=0).fit(images)
        >>> pca.label(pca.components_).shape
        (2, 3, 4)
        """
        names = self._score_names(self._count)
        return self._base.features.label(values, axis, names)

    def get_feature_names_out(
        self, input_features: Sequence[Any] | NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Name the columns that `transform` returns.

        Parameters
        ----------
        input_features : sequence of d names, optional
            If given, they must match the fit's.

        Returns
        -------
        numpy array of shape (k,)
            ``pca0``, ``pca1``, and so on. With ``whiten="zca"``, the d features' names.
        """
        features = (fit := self._base).features
        if input_features is not None and not features.are_vectors_of(input_features):
            require_width((len(input_features),), features.width, "input_features")
            # scikit-learn makes up names of its own for labels that are not text.
            if features.names and all(isinstance(x, str) for x in features.names.original):
                features.names.require_same(Names(input_features))
            if fit.settings.whiten == "zca":
                return np.array(input_features, dtype=object)
        zca = fit.settings.whiten == "zca"
        return as_objects(features.all_names() if zca else self._score_names(self._count))

    # Likelihood

    def score_samples(self, X: Any) -> Array:
        """Compute each row's log-likelihood under probabilistic PCA.

        Parameters
        ----------
        X : array-like of shape (..., d)
            As in `transform`.

        Returns
        -------
        array of shape (...)
            The log density of a Gaussian with `mean_` and `get_covariance`. Whitening
            does not change it. If that covariance is singular, a row outside its span has -inf.
        """
        return apply.log_density(*self._read(X))

    def score(self, X: Any, y: Any = None) -> float:
        """Compute the mean log-likelihood of the rows under probabilistic PCA.

        Parameters
        ----------
        X : array-like of shape (..., d)
            As in `transform`.
        y : ignored
            Accepted for scikit-learn's pipelines.

        Returns
        -------
        float
            The mean of `score_samples`. Higher is better.
        """
        with raising_on_all_ranks(X):
            return apply.mean_log_density(*self._read(X))

    def get_covariance(self) -> Array:
        """Compute the covariance matrix of the probabilistic PCA model.

        It has the kept variances along the components, and `noise_variance_` in all
        other directions.

        Returns
        -------
        array of shape (d, d)
            The covariance in the data's own units. d is at most 20,000.
        """
        return apply.matrix(self._fit, likelihood.covariance)

    def get_precision(self) -> Array:
        """Compute the inverse of the model's covariance matrix.

        Returns
        -------
        array of shape (d, d)
            The inverse of `get_covariance`, or its pseudo-inverse if it is singular.
        """
        return apply.matrix(self._fit, likelihood.precision)

    # Reading a model

    def summary(self) -> Summary:
        """Describe each component's size and its leading features.

        Returns
        -------
        Summary
            A table that prints as text, and as HTML in a notebook.

        Examples
        --------
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).summary()
             Std. dev.    Share  Cumulative  Leading features
        PC1          5  100.00%     100.00%  x1 (+0.80), x0 (+0.60)
        """
        return summarise(self._fit)

    def hotelling_t2(self, X: Any) -> Array:
        """Measure how far each row lies from the mean, along the kept components.

        Parameters
        ----------
        X : array-like of shape (..., d)
            As in `transform`.

        Returns
        -------
        array of shape (...)
            Hotelling's T²: the sum of the squared scores, each over its variance.
        """
        return apply.hotelling_t2(*self._read(X))

    def q_residuals(self, X: Any) -> Array:
        """Measure how much of each row the kept components cannot rebuild.

        Parameters
        ----------
        X : array-like of shape (..., d)
            As in `transform`.

        Returns
        -------
        array of shape (...)
            Q, the squared prediction error, after any scaling and feature weights. Null components
            rebuild nothing.
        """
        return apply.q_residuals(*self._read(X))

    def outliers(self, X: Any, alpha: float = 0.01, *, fitted: bool | None = None) -> Array:
        """Flag the rows whose `hotelling_t2` or `q_residuals` is too large.

        This needs scipy. `anypca.analysis.monitor` also gives the limits and p-values.

        Parameters
        ----------
        X : array-like of shape (..., d)
            As in `transform`.
        alpha : float, default=0.01
            The share of Gaussian rows that the two tests flag together. Real data
            has heavier tails, so expect more.
        fitted : bool, optional
            Whether the model was fitted to these rows, which it then fits better than new ones. By
            default, True if X is the whole fitted table, in any order. Lazy and sharded X count as
            new, as do any rows of a model that was weighted or imputed, where True raises.

        Returns
        -------
        boolean array of shape (...)
            True for each outlier.

        Examples
        --------
        >>> X = np.random.default_rng(0).normal(size=(500, 3)) * [10, 1, 1]
        >>> PCA(1).fit(X).outliers([[5, 0, 0], [50, 0, 0], [0, 5, 0]])
        array([False,  True,  True])
        """
        from ._model.outliers import are_fitted, is_outlier, with_limits

        fit, data = self._read(X)
        found = with_limits(fit, alpha, are_fitted(fit, data, fitted)).flat(fit, data)
        return data.samples.wrap(is_outlier(found))

    # Moving and keeping

    def to(self, namespace: Any, device: Any = None, dtype: Any = None) -> Self:
        """Copy the model to another library, device or float type.

        Parameters
        ----------
        namespace : module
            The library, such as ``numpy``, ``torch`` or ``jax.numpy``.
        device : optional
            By default, that library's default device. Given one of JAX's shardings, the
            model is replicated over its devices.
        dtype : float32 or float64, optional
            By default the model's own, or float32 on a device without float64.

        Returns
        -------
        PCA
            A new model. A stream can go on there.

        Examples
        --------
        >>> PCA(1).fit([[0, 0], [3, 4]]).to(np, dtype=np.float32).mean_
        array([1.5, 2. ], dtype=float32)
        """
        from ._interop.transfer import moved

        return self._twin(moved(self._snapshot(), namespace, device, dtype).state())

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the model in the ``.npz`` format, which later releases will open.

        Parameters
        ----------
        path : str, path or binary file
            No suffix is added. A file at that path is replaced only once the new one is
            complete.

        Examples
        --------
        >>> PCA(1).fit([[0, 0], [3, 4]]).save("model.npz")
        >>> PCA.load("model.npz").mean_
        array([1.5, 2. ])
        """
        from ._interop import saved

        saved.write(path, type(self), self._saved())

    def state_dict(self) -> dict[str, Any]:
        """Return the whole model or stream as a flat dict, for a checkpoint.

        Returns
        -------
        dict
            Copies of the model's arrays, in their own library, and one string. For a
            torch model, it can be loaded with ``torch.load(weights_only=True)``. A model without
            rows gives only the string.
        """
        from ._interop.saved import state_of

        state = self._state
        return state_of(type(self), self._saved(empty=not (state.base or state.pending)))

    def load_state_dict(self, state: Mapping[str, Any]) -> Self:
        """Restore a model or a stream, with its parameters.

        If it raises, this model is left as it was.

        Parameters
        ----------
        state : dict
            A result of `state_dict`. The model will be in the library and on the device
            of its arrays.

        Returns
        -------
        PCA
            This model.
        """
        from ._interop.saved import from_state

        snapshot, parameters, output = from_state(type(self), state)
        self._update(lambda _: snapshot.state())
        vars(self).update(parameters, _output=output)
        return self

    def _saved(self, empty: bool = False) -> Any:
        from ._interop.saved import Saved

        parameters = self._own_parameters() | self.get_params()
        if empty:
            return Saved(Snapshot(None, None, {}), parameters, self._output)
        fit, edited, rest = self._snapshot()
        fit, edited = (x and self._whitening(x) for x in (fit, edited))
        return Saved(Snapshot(fit, edited, rest), parameters, self._output)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes]) -> Self:
        """Read a model that `save` wrote. No code in the file is run.

        Parameters
        ----------
        path : str, path or binary file
            A file from this release or any earlier one.

        Returns
        -------
        PCA
            The model, in numpy. `to` moves it elsewhere.

        Raises
        ------
        ValueError
            If the file is cut short, corrupt, not a model, or from a newer release.
        """
        from ._interop import saved

        snapshot, parameters, output = saved.read(path, cls)
        taken = defaults_of(cls).keys() & parameters.keys()
        pca = cls(**{name: parameters.pop(name) for name in taken})
        vars(pca).update(parameters, _output=output)
        pca._update(lambda _: snapshot.state())
        return pca

    def as_torch_module(self) -> Any:
        """Make a torch layer that computes `transform`.

        Returns
        -------
        anypca.nn.Projection
            A module that holds the model in buffers, on the model's device if that is
            torch's.
        """
        from .nn import Projection, _state_of

        tensors = self if self._base.backend.library == "torch" else self.to(optional("torch"))
        return Projection(_state_of(tensors._projecting_fit))


DEFAULTS = defaults_of(PCA)
