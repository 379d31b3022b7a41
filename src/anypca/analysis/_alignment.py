"""Giving components the signs of a reference's, or of the previous window's."""

from __future__ import annotations

from copy import copy
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._model.entry import entry_point
from .._pca import PCA
from .._platform.host import to_host
from ._tables import any_fit, like_model, require_same_features

Fitted = TypeVar("Fitted", bound=PCA)


@entry_point
def align(pca: Fitted, reference: PCA | None = None) -> Fitted:
    """Flip the signs of components, so that they can be compared across fits.

    A component's sign is arbitrary, and a small change in the data can flip it. Only signs change
    here: components whose variances have crossed are not put in another order.

    Parameters
    ----------
    pca : PCA
        A fitted model, or a stack of them.
    reference : PCA, optional
        A model of the same features, in any library. Each component is turned toward the one with
        its number here, if there is one. A stack takes one reference, or a stack of them. Without
        a reference, each model of a stack follows the one before it along the first axis, as for
        rolling windows and video frames.

    Returns
    -------
    PCA
        A copy with other signs.

    Examples
    --------
    >>> today, yesterday = PCA(1).fit([[0, 0], [-3, 4]]), PCA(1).fit([[0, 0], [-4, 3]])
    >>> today.components_, align(today, yesterday).components_
    (array([[-0.6,  0.8]]), array([[ 0.6, -0.8]]))
    """
    fit = any_fit(pca, "align")
    components = fit.whole_model.components
    if reference is not None:
        other = any_fit(reference, "align")
        require_same_features(fit, other, "align")
        signs = _toward(to_host(components), to_host(other.whole_model.components))
    elif components.ndim > 2:
        signs = _in_sequence(to_host(fit.whole_model.live_components()))
    else:
        raise ValueError("align needs a reference, unless the model is a stack from batched=True.")
    aligned = copy(pca)
    aligned.components_ = components * like_model(fit, signs[..., None])
    return aligned


def _signs(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.vecdot(a, b) < 0, -1.0, 1.0)


def _toward(components: NDArray[Any], reference: NDArray[Any]) -> NDArray[Any]:
    own, theirs = components.shape[:-2], reference.shape[:-2]
    pairs = zip(reversed(own), reversed(theirs), strict=False)
    if len(theirs) > len(own) or any(b not in (1, a) for a, b in pairs):
        raise ValueError(
            f"The reference is a stack of shape {theirs}, which does not broadcast to the "
            f"model's {own}."
        )
    signs, k = np.ones(components.shape[:-1]), min(components.shape[-2], reference.shape[-2])
    signs[..., :k] = _signs(components[..., :k, :], reference[..., :k, :])
    return signs


def _in_sequence(components: NDArray[Any]) -> NDArray[Any]:
    """A null component, as of a blank frame, is zeros here. The next follows the one before it."""
    live = components.any(axis=-1, keepdims=True)
    places = np.indices(live.shape)[0]
    latest = np.take_along_axis(components, np.maximum.accumulate(places * live), axis=0)
    return np.cumprod(_signs(components, np.concatenate([components[:1], latest[:-1]])), axis=0)
