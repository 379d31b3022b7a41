"""Giving components the signs of a reference's, or of the previous window's."""

from __future__ import annotations

from copy import copy
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._model.entry import entry_point
from .._model.unknown import Unknown
from .._pca import PCA
from .._platform.host import to_host
from .._solve.model import Model
from ._tables import any_fit, like_model, require_same_features

Fitted = TypeVar("Fitted", bound=PCA)

NEAR = 0.5**0.5  # A component can be this near only one of some orthogonal directions.
# In samples of n rows, the log ratio of two equal variances exceeds this over √n once in 3,000.
APART = 8.0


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
        rolling windows and video frames. A component that trades places with a neighbour of about
        the same variance keeps its sign, in its new place and when it comes back.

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
        axes, apart = to_host(fit.whole_model.live_components()), _are_apart(fit.whole_model)
        signs = np.ones(axes.shape[:-1])
        for at in np.ndindex(axes.shape[1:-2]) if axes.size else ():
            signs[:, *at] = _in_sequence(axes[:, *at], apart[:, *at])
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


def _are_apart(model: Model) -> NDArray[np.bool_]:
    """Flag the components whose variance is too far from its neighbours' for them to mix."""
    needed = (model.deviations, model.tail_deviations, model.effective_rows)
    if any(isinstance(x, Unknown) for x in needed):
        return np.ones(model.components.shape[:-1], bool)
    kept, tail, rows = (to_host(x).astype(float) for x in needed)
    logs = 2 * np.log(np.concatenate([kept, tail.max(axis=-1, keepdims=True, initial=0)], axis=-1))
    steps = np.nan_to_num(-np.diff(logs, prepend=np.inf))
    gaps = np.minimum(steps[..., :-1], steps[..., 1:])
    # A component that is never far from its neighbours is followed where it is farthest.
    wide = np.minimum(APART / np.sqrt(rows[..., None]), np.median(gaps, axis=0))
    # Variances that trade places pass each other, so a stretch of narrow gaps counts only if one
    # of them is less than half as wide.
    is_narrow, mixes = gaps < wide, gaps < wide / 2
    for time in range(1, len(gaps)):
        mixes[time] |= mixes[time - 1] & is_narrow[time]
    for time in reversed(range(1, len(gaps))):
        mixes[time - 1] |= mixes[time] & is_narrow[time - 1]
    return np.asarray(~mixes)


def _in_sequence(components: NDArray[Any], apart: NDArray[np.bool_]) -> NDArray[Any]:
    """Sign each component as the remembered direction that it is near, or else as its forerunner.

    A remembered direction follows its component only while that is apart from its neighbours, and
    so is not carried along when two trade places. A null component, as of a blank frame, is zeros.
    """
    count, k, d = components.shape
    signs, rows, before = np.ones((count, k)), np.arange(k), np.zeros((k, d))
    remembered, last_seen, places = np.zeros((2 * k, d)), np.full(2 * k, -1), np.arange(k)
    for time, axes in enumerate(components):
        cosines, live = axes @ remembered.T, axes.any(axis=-1)
        places = np.where(abs(cosines[rows, places]) > NEAR, places, abs(cosines).argmax(axis=1))
        is_known = abs(found := cosines[rows, places]) > NEAR
        signs[time, np.where(is_known, found, np.vecdot(axes, before)) < 0] = -1
        before[live] = (axes * signs[time, :, None])[live]
        last_seen[places[is_known]] = time
        follows = live & (apart[time] | (time == 0))
        if (is_new := follows & ~is_known).any():
            places[is_new] = np.argsort(last_seen, kind="stable")[: is_new.sum()]
            last_seen[places[is_new]] = time
        remembered[places[follows]] = before[follows]
    return signs
