"""Models that were made elsewhere, and models for elsewhere.

Only `to_sklearn` imports scikit-learn.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ._labels.names import Names
from ._model.summary import require_single
from ._pca import PCA
from ._platform.backend import backend_of, instance_of
from ._platform.host import move
from ._solve.settings import Whiten

__all__ = ["from_components", "from_sklearn", "to_sklearn"]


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
    pca.components_, pca.mean_ = components, mean
    if explained_variance is not None:
        pca.explained_variance_ = explained_variance
    elif whiten:
        raise ValueError("Whitening needs explained_variance.")
    pca.n_components = pca.n_components_  # Reading `n_components_` checks the shapes.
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
        A model with the same fitted attributes. It cannot take more rows or give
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
    pca = from_components(
        fitted.components_,
        mean=fitted.mean_,
        explained_variance=fitted.explained_variance_,
        whiten=fitted.whiten,
    )
    fit, model = pca._fit, pca._fit.whole_model
    n = int(getattr(fitted, "n_samples_seen_", None) or fitted.n_samples_)
    noise = max(float(fitted.noise_variance_), 0.0)
    others: dict[str, Any] = {
        "ratios": fitted.explained_variance_ratio_,
        "singular_values": fitted.singular_values_,
        "noise_variance": np.array(noise),
        "noise_deviation": np.array(noise**0.5),
        "effective_rows": np.array(float(n)),
    }
    others = {
        name: move(x, backend_of(model.mean), model.mean.dtype) * 1 for name, x in others.items()
    }
    names = getattr(fitted, "feature_names_in_", None)
    features = replace(fit.features, names=None if names is None else Names(list(names)))
    pca._state = replace(fit, features=features, solved=[model._replace(n_samples=n, **others)])
    return pca


def to_sklearn(pca: PCA) -> Any:
    """Make the scikit-learn model that has the same `transform`.

    Parameters
    ----------
    pca : PCA
        Fitted, in any library.

    Returns
    -------
    sklearn.decomposition.PCA or sklearn.pipeline.Pipeline
        With `scale` or `feature_weight`, a ``StandardScaler`` and then the ``PCA``.

    Raises
    ------
    ValueError
        Where scikit-learn has no equal: ZCA, a ridge, whitened null components, skipped
        features, stacks, and features with several axes.
    """
    from sklearn.decomposition import PCA as SklearnPCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not isinstance(pca, PCA):
        raise TypeError(f"to_sklearn takes a fitted PCA; got {type(pca).__name__}.")
    require_single(pca._fit, "to_sklearn")
    pca = pca.to(np)
    model, features = pca._fit.model, pca._fit.features
    mean, whiten = pca.mean_, bool(model.whiten)
    for lacks, what in [
        (model.whiten == "zca", 'whiten="zca". Set whiten=True'),
        (whiten and model.ridge, "whiten_ridge. Set it to 0"),
        (whiten and not pca.explained_variance_.all(), "whitening a null component. Truncate it"),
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

    theirs = first = SklearnPCA(pca.n_components_, whiten=whiten)
    # scikit-learn's transform reads the variances, even where it does not use them.
    theirs.explained_variance_ = np.full_like(pca.components_[:, 0], np.nan)
    for name in _SHARED_ATTRIBUTES:
        if hasattr(pca, name):
            setattr(theirs, name, np.array(getattr(pca, name))[()])
    if model.scaled:
        first, theirs.mean_ = StandardScaler(), np.zeros_like(mean)
        first.mean_ = mean
        first.scale_ = np.array(model.scale)
        first.var_ = model.scale**2
        first.n_features_in_ = features.width
    if features.names and all(isinstance(x, str) for x in features.names.original):
        first.feature_names_in_ = pca.feature_names_in_
    return make_pipeline(first, theirs) if model.scaled else theirs


_SHARED_ATTRIBUTES = (
    "components_",
    "mean_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "noise_variance_",
    "n_components_",
    "n_samples_",
    "n_features_in_",
)
