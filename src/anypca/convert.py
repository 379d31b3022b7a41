"""Models that were made elsewhere, and models for elsewhere.

Only `to_sklearn` imports scikit-learn.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from . import functional
from ._interop.covariance import stream_of
from ._labels.names import Names
from ._model.entry import not_a_model
from ._model.state import State
from ._model.summary import require_single
from ._model.unknown import Unknown, known
from ._pca import PCA
from ._platform.backend import backend_of, instance_of
from ._platform.context import computing_on, own_copy
from ._platform.host import move, to_host
from ._platform.tracing import known_true
from ._solve.checks import require_kind
from ._solve.settings import Whiten
from ._sources.values import as_array

__all__ = [
    "from_components",
    "from_covariance",
    "from_functional",
    "from_sklearn",
    "to_functional",
    "to_sklearn",
]

MEAN_CANCELS = 1e-3  # Float32's ε times the mean is then 1e-4 of a deviation.


def from_components(
    components: Any, *, mean: Any = None, explained_variance: Any = None, whiten: Whiten = False
) -> PCA:
    """Make a model from its arrays, which must be of one library and device.

    Parameters
    ----------
    components : array of shape (k, d)
        One axis in each row.
    mean : array of shape (d,), optional
        The mean to subtract. By default, rows are not centred.
    explained_variance : array of shape (k,), optional
        The variance along each axis. Whitening, `loadings_` and T² need it.
    whiten : bool or "zca", default=False
        As in `PCA`.

    Returns
    -------
    PCA
        A model that projects and rebuilds rows. A method that needs more, such as
        `score`, raises an error that says what is missing.

    Examples
    --------
    >>> pca = from_components(np.array([[0.6, 0.8]]), mean=np.array([1.0, 1.0]))
    >>> pca.transform([[4.0, 5.0]])
    array([[5.]])
    """
    pca = PCA(whiten=whiten, center=mean is not None)
    pca.components_ = components
    axes = pca.components_.ndim - 1
    if getattr(mean, "ndim", 0) > axes and mean.shape[-2] == 1:  # It was taken with keepdims.
        mean = mean.iloc[0] if hasattr(mean, "iloc") else as_array(mean, "mean")[..., 0, :]
    pca.mean_ = mean
    if explained_variance is not None:
        pca.explained_variance_ = explained_variance
    elif whiten:
        raise ValueError("Whitening needs explained_variance.")
    pca.n_components = pca._count  # This checks the shapes too.
    return pca


def from_sklearn(fitted: Any) -> PCA:
    """Make a model from one of scikit-learn's.

    Parameters
    ----------
    fitted : sklearn.decomposition.PCA or IncrementalPCA
        A fitted model, which is not changed.

    Returns
    -------
    PCA
        A model with the same fitted attributes, but that its noise variance is over all d - k
        discarded directions and all the rows. It cannot take more rows or give
        outlier limits, since scikit-learn keeps neither the covariance matrix nor the
        discarded variances.
    """
    kinds = ("PCA", "IncrementalPCA")
    if not any(instance_of(fitted, "sklearn.decomposition", kind) for kind in kinds):
        raise TypeError(
            "from_sklearn takes scikit-learn's PCA or IncrementalPCA; got "
            f"{type(fitted).__name__}. For other models, use from_components."
        )
    if not hasattr(fitted, "components_"):
        raise ValueError(f"This {type(fitted).__name__} is not fitted yet.")
    variances = to_host(fitted.explained_variance_)
    if fitted.whiten and _is_clipped(variances):
        raise ValueError(
            "scikit-learn does not whiten this model's smallest components, whose deviations are "
            f"below {np.finfo(variances.dtype).eps:.2g}, so no model here has its transform. Set "
            "its whiten to False, convert it, and set whiten=True on the result to whiten them."
        )
    pca = from_components(
        fitted.components_,
        mean=fitted.mean_,
        explained_variance=fitted.explained_variance_,
        whiten=fitted.whiten,
    )
    fit, model = pca._fit, pca._fit.whole_model
    n = int(getattr(fitted, "n_samples_seen_", None) or fitted.n_samples_)
    noise = _noise_variance(fitted, n)
    others: dict[str, Any] = {
        "ratios": fitted.explained_variance_ratio_,
        "singular_values": fitted.singular_values_,
        "noise_variance": np.array(noise),
        "noise_deviation": np.array(noise**0.5),
        "fitted_noise": np.array(noise**0.5),
        "effective_rows": np.array(float(n)),
    }
    others = {
        name: move(x, backend_of(model.mean), model.mean.dtype) * 1 for name, x in others.items()
    }
    names = getattr(fitted, "feature_names_in_", None)
    features = replace(fit.features, names=None if names is None else Names(list(names)))
    fit = replace(fit, features=features, solved=[model._replace(n_samples=n, **others)])
    pca._update(lambda _: State(fit))
    return pca


def _is_clipped(variances: Any) -> bool:
    """Tell whether scikit-learn would whiten by ε, in place of one of these deviations."""
    return not np.all((np.sqrt(variances) >= np.finfo(variances.dtype).eps) & (variances < np.inf))


def _noise_variance(fitted: Any, n: int) -> float:
    """Spread the discarded variance over all d - k directions, as a density needs."""
    (k, d), variances = fitted.components_.shape, to_host(fitted.explained_variance_)
    if not hasattr(fitted, "n_samples_seen_"):  # PCA spreads it over min(n, d) - k.
        return max(float(fitted.noise_variance_ * (min(n, d) - k) / max(d - k, 1)), 0.0)
    # IncrementalPCA has that of its last batch alone, but its shares are of the whole.
    share = float(to_host(fitted.explained_variance_ratio_).sum(dtype=float))
    if k == d or not 0 < share < 1 - 8 * np.finfo(variances.dtype).eps:
        return 0.0
    return float(variances.sum(dtype=float) * (1 / share - 1) / (d - k))


def from_functional(model: functional.Model) -> PCA:
    """Make a PCA from a model of `anypca.functional`.

    Parameters
    ----------
    model : anypca.functional.Model
        Its arrays are copied.

    Returns
    -------
    PCA
        As `from_components` gives, with the scale, the shares and the noise too.

    Examples
    --------
    >>> model = functional.fit(np.array([[0.0, 0.0], [3.0, 4.0]]), 1)
    >>> from_functional(model).explained_variance_ratio_
    array([1.])
    """
    require_kind(model, functional.Model)
    with computing_on(backend_of(model.mean)):
        axes = functional._projector(own := functional.Model._make(map(own_copy, model)))
        pca = from_components(own.components, mean=own.mean)
        pca.batched, pca.scale = own.mean.ndim > 1, not known_true(own.scale == 1)
        whole = pca._base.whole_model._replace(
            scaled=pca.scale,
            scale=own.scale,
            mean_low=own.mean_low,
            deviations=axes.deviations,
            variances=own.explained_variance,
            ratios=own.explained_variance_ratio,
            noise_variance=own.noise_variance,
            noise_deviation=axes.discarded,
            fitted_noise=None,
        )
    fit = replace(pca._base, settings=pca._settings()).with_only(whole)
    pca._update(lambda _: State(edited=fit))
    return pca


def to_functional(pca: PCA) -> functional.Model:
    """Make the model of `anypca.functional` that has the same `transform`, but for whitening.

    Parameters
    ----------
    pca : PCA
        Fitted, in any library. Any feature weights become part of the scale.

    Returns
    -------
    anypca.functional.Model
        Copies of its arrays. To whiten, pass `whiten` to `functional.transform`.

    Raises
    ------
    ValueError
        Where there is no equal: skipped features, features that are not the last axis, and an
        assigned model that lacks its variances, shares or noise.
    """
    if not isinstance(pca, PCA):
        raise not_a_model(pca, "to_functional")
    model, features = (fit := pca._fit).whole_model, fit.features
    if features.kept is not None:
        raise ValueError("anypca.functional cannot skip features. Drop them before the fit.")
    stack, samples = model.mean.ndim - 1, features.sample_axes or ()
    if len(features.shape) > 1 or (samples and samples[-1] >= stack + len(samples)):
        raise ValueError("anypca.functional needs the features as the last axis. Fit flat rows.")
    with computing_on(fit.backend):
        arrays = (known(getattr(model, name)) for name in functional._FIELDS)
        return functional.Model._make(map(own_copy, arrays))


def from_covariance(covariance: Any, *, n_samples: int, mean: Any = None, **parameters: Any) -> PCA:
    """Make a stream that has seen rows with this covariance.

    Parameters
    ----------
    covariance : array or data frame of shape (d, d)
        With divisor n - 1. A correlation matrix may be as published: one triangle may be NaN, and
        if rounding has left it slightly indefinite, its negative eigenvalues are set to 0.
    n_samples : int
        The number of rows, n.
    mean : array of shape (d,), optional
        By default, zeros.
    **parameters
        Those of `PCA`.

    Returns
    -------
    PCA
        A model in the library of the covariance, with any frame's labels. It can take more rows.

    Examples
    --------
    >>> from_covariance([[1, 0.6], [0.6, 1]], n_samples=100).explained_variance_
    array([1.6, 0.4])
    """
    pca = PCA(**parameters)
    fit = stream_of(covariance, n_samples, mean, pca._settings(), pca.feature_weight)
    pca._update(lambda _: State(fit))
    return pca


@np.errstate(over="ignore", under="ignore")
def to_sklearn(pca: PCA) -> Any:
    """Make the scikit-learn model that has the same `transform`.

    Parameters
    ----------
    pca : PCA
        Fitted, in any library.

    Returns
    -------
    sklearn.decomposition.PCA or sklearn.pipeline.Pipeline
        With `scale` or `feature_weight`, a ``StandardScaler`` and then the ``PCA``. A float32 model
        becomes float64 where scikit-learn would lose its scores to a large mean or to small units.

    Raises
    ------
    ValueError
        Where scikit-learn has no equal: ZCA, a ridge, whitened deviations below 2e-16, skipped
        features, stacks, and features with several axes.
    """
    from sklearn.decomposition import PCA as SklearnPCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not isinstance(pca, PCA):
        raise not_a_model(pca, "to_sklearn")
    require_single(pca._fit, "to_sklearn")
    pca = pca.to(np)
    if _needs_float64(pca._projecting_fit.model):
        pca = pca.to(np, dtype=np.float64)
    model, features = pca._projecting_fit.model, pca._base.features
    mean, whiten = pca.mean_, bool(model.whiten)
    variances = model.deviations**2 if whiten else None
    for lacks, what in [
        (model.whiten == "zca", 'whiten="zca". Set whiten=True'),
        (whiten and model.ridge, "whiten_ridge. Set it to 0"),
        (whiten and not to_host(model.deviations).all(), "whitening a null component. Truncate it"),
        (whiten and _is_clipped(variances), "whitening in such extreme units. Rescale the data"),
        (features.kept is not None, "skipped features. Drop them before the fit"),
        (
            len(features.shape) > 1
            or (features.sample_axes or (0,))[0] > 0
            or len(features.sample_axes or ()) > 1,
            "sample_axes. Fit flat rows",
        ),
    ]:
        if lacks:
            raise ValueError(f"scikit-learn has no equal of {what}, or use affine().")

    theirs = first = SklearnPCA(pca._count, whiten=whiten)
    # scikit-learn's transform reads the variances, even where it does not use them.
    theirs.explained_variance_ = np.full_like(pca.components_[:, 0], np.nan)
    for name in _SHARED_ATTRIBUTES:
        if hasattr(pca, name):
            setattr(theirs, name, np.array(getattr(pca, name))[()])
    theirs.n_components_, theirs.mean_ = pca._count, mean + model.mean_low
    if whiten:  # The square of a float32 deviation may have left that type's range.
        theirs.explained_variance_ = variances
    if model.scaled:
        first, theirs.mean_ = StandardScaler(), model.mean_low / model.scale
        first.mean_ = mean
        first.scale_ = np.array(model.scale)
        first.var_ = model.scale**2
        first.n_features_in_ = features.width
    if features.names and all(isinstance(x, str) for x in features.names.original):
        first.feature_names_in_ = pca.feature_names_in_
    return make_pipeline(first, theirs) if model.scaled else theirs


def _needs_float64(model: Any) -> bool:
    """Tell whether scikit-learn's float32 arithmetic would spoil the scores."""
    if model.mean.dtype != np.float32 or isinstance(model.deviations, Unknown):
        return False
    # It subtracts the mean after the product, so a score errs by ε times the mean.
    sizes = model.deviations if model.whiten else model.deviations[:1]
    cancels = not model.scaled and np.any(sizes < MEAN_CANCELS * abs(model.mean).max())
    return bool(cancels or (model.whiten and _is_clipped(sizes**2)))


_SHARED_ATTRIBUTES = (
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "noise_variance_",
    "n_samples_",
    "n_features_in_",
)
