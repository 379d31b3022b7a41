"""PCA as functions on arrays, for framework-neutral libraries, training steps and compiled code.

This is the mathematics of `anypca.PCA`, with no labels, files or state. X is a dense array of shape
(..., n, d) from any standard library, and its leading axes are a stack of separate problems.

`fit` takes all the rows at once. A stream takes the `moments` of each batch, adds them up with
`merge`, and calls `solve` when it wants a model. `refresh` moves one toward new rows.
`transform` and `inverse_transform` use one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from ._platform.arrays import (
    common_types,
    require_dense_array,
    require_together,
    widens_by_itself,
)
from ._platform.backend import backend_of, cast, instance_of, is_array, namespace
from ._platform.buffers import compact
from ._platform.context import (
    call_on,
    has_hidden_float64,
    on_its_device,
    outside_compiled_code,
    outside_inference_mode,
    with_float64,
)
from ._platform.dtypes import complex_error, is_complex
from ._platform.host import move
from ._platform.jit import jittable
from ._platform.namespaces import is_compiling
from ._platform.tracing import stop_gradient
from ._solve import checks, projection
from ._solve import model as full
from ._solve.arithmetic import safe_divide, safe_sqrt
from ._solve.blocks import checked_block, dense_source
from ._solve.complex_rows import fit_complex
from ._solve.few_rows import fit_with_nulls, solve_with_nulls
from ._solve.moments.packed import merged, packed, unpacked
from ._solve.moments.unchecked import unchecked_moments
from ._solve.refresh import refreshed
from ._solve.settings import Settings
from ._solve.size_limits import require_streamable_width

__all__ = [
    "Model",
    "Moments",
    "fit",
    "inverse_transform",
    "merge",
    "moments",
    "refresh",
    "solve",
    "transform",
]

# An array is in the library of the data, which no annotation can know.
Array: TypeAlias = Any

SHARES_ROUNDING = 1e-6  # Float32 shares of a whole can add up to this much less than 1.


class Model(NamedTuple):
    """A fitted PCA, as arrays in the library, on the device and of the float type of its data.

    Parameters
    ----------
    components : array of shape (..., k, d)
        The principal axes, as orthonormal rows, by falling variance. For complex data they are
        the rows of Vᴴ, and they and the mean are the only complex arrays.
    mean : array of shape (..., d)
        Each feature's mean, or 0 with ``center=False``.
    scale : array of shape (..., d)
        What each feature is divided by. It is 1 if unscaled or constant.
    explained_variance : array of shape (..., k)
        The variance along each component.
    explained_variance_ratio : array of shape (..., k)
        Each component's share of the total variance.
    noise_variance : array of shape (...)
        The mean variance in the d - k discarded directions.
    mean_low : array of shape (..., d)
        What rounding cut from `mean`. It matters where the mean is far larger than the spread.
    deviations : array of shape (..., k)
        The square roots of the variances. Whitening falls back on these in extreme units, where
        only the variances leave the float's range.
    """

    components: Array
    mean: Array
    scale: Array
    explained_variance: Array
    explained_variance_ratio: Array
    noise_variance: Array
    mean_low: Array
    deviations: Array


class Moments(NamedTuple):
    """All that a PCA needs of some rows. Pass it to `merge` and `solve`.

    A device without float64 also keeps what rounding cut from two fields: as a fifth entry of
    `weights`, and as d more rows of `scatter`.

    Parameters
    ----------
    weights : array of shape (..., 4)
        The number of rows of positive weight, and three sums of the weights.
    mean, mean_low : arrays of shape (..., d)
        The mean in two parts, as multiples of `unit`.
    scatter : array of shape (..., d, d)
        The mean outer product of the centred rows, in those units.
    unit : array of shape (..., d)
        A power of two for each column, which keeps squares in range.
    epsilon : array of shape (..., d)
        The precision that the rows were stored in. It alone has their float type, and the other
        arrays are float64 wherever the device has it.
    """

    weights: Array
    mean: Array
    mean_low: Array
    scatter: Array
    unit: Array
    epsilon: Array


@outside_compiled_code
def fit(
    X: Array,
    n_components: int | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    sample_weight: Any = None,
    tol: float = 0.0,
) -> Model:
    """Fit to the rows of X. The numbers are those of `PCA.fit`, and no gradient flows through it.

    Parameters
    ----------
    X : array of shape (..., n, d)
        The rows, real or complex. NaN and infinity raise, unless the call is traced.
    n_components : int, optional
        How many components to keep. By default, min(n, d).
    center, scale : bool
        Whether to subtract each feature's mean, and to divide by its standard deviation.
    sample_weight : array of shape (..., n), optional
        An integer weight m is the same as repeating the row m times, and 0 drops the row. The
        leading axes broadcast against the stack.
    tol : float, default=0.0
        Lets a search stop at this relative residual, as in `PCA`. 0 keeps the promised accuracy.

    Returns
    -------
    Model
        A matrix of a stack that has too few rows of positive weight gets null components.

    Examples
    --------
    >>> import numpy as np
    >>> model = fit(np.array([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]]), 1)
    >>> model.components, transform(model, np.array([9.0, 12.0]))
    (array([[0.6, 0.8]]), array([10.]))
    """
    require_dense_array(X)
    settings = _settings(n_components, center, scale, X.ndim > 2, tol)
    return call_on(backend_of(X), lambda: _fit(X, sample_weight, settings))


def transform(
    model: Model, X: Array, *, whiten: bool | Literal["zca"] = False, whiten_ridge: float = 0.0
) -> Array:
    """Project rows on the components.

    Like any layer, it passes gradients, lets NaN spread, and follows torch's autocast and TF32.

    Parameters
    ----------
    model : Model
        Any stack of models is broadcast against the leading axes of X.
    X : array of shape (..., n, d) or (d,)
        Rows, in the model's library and on its device.
    whiten : bool or "zca", default=False
        Scale the scores to unit variance. ``"zca"`` then rotates them back to the features.
    whiten_ridge : float, default=0.0
        Whitening divides a score of variance λ by √(λ + whiten_ridge · λ₁).

    Returns
    -------
    array of shape (..., n, k)
        The scores. With ZCA, the last axis has length d.
    """
    return _apply(projection.project, model, X, False, whiten, whiten_ridge)


def inverse_transform(
    model: Model, scores: Array, *, whiten: bool | Literal["zca"] = False, whiten_ridge: float = 0.0
) -> Array:
    """Rebuild rows from their scores.

    Parameters
    ----------
    model : Model
        As in `transform`.
    scores : array of shape (..., n, k) or (k,)
        A result of `transform`.
    whiten : bool or "zca", default=False
        As it was in `transform`.
    whiten_ridge : float, default=0.0
        As it was in `transform`.

    Returns
    -------
    array of shape (..., n, d)
        Rows in the data's units.
    """
    return _apply(projection.rebuild, model, scores, whiten != "zca", whiten, whiten_ridge)


def moments(X: Array, sample_weight: Any = None) -> Moments:
    """Summarise a batch of rows. It reads no value, so NaN spreads until `solve` finds it.

    Parameters
    ----------
    X : array of shape (..., n, d)
        Any number of rows. d is at most 32,768.
    sample_weight : array of shape (..., n), optional
        As in `fit`. No rows, or only weights of 0, give the state that merges as nothing.

    Returns
    -------
    Moments
        Its shapes and types do not depend on n.

    Examples
    --------
    >>> import numpy as np
    >>> state = merge(moments(np.array([[0.0, 0.0]])), moments(np.array([[3.0, 4.0]])))
    >>> solve(state, 1).components
    array([[0.6, 0.8]])
    """
    require_dense_array(X)
    require_streamable_width(X.shape[-1] if X.ndim else 0)
    return _traceable(X, _moments, X, sample_weight)


def merge(first: Moments, second: Moments, *, decay: float | Array = 1.0) -> Moments:
    """Combine the moments of two sets of rows. It reads no value.

    Parameters
    ----------
    first, second : Moments
        Of the same stack and features.
    decay : float or array, default=1.0
        Multiplies the weights of the first one's rows, so that a stream can follow a drift. An
        array has one value, or one for each matrix of the stack.

    Returns
    -------
    Moments
        Those of the rows of both.
    """
    checks.require_kind(first, Moments)
    checks.require_kind(second, Moments)
    require_together(second.mean, first.mean)
    checks.require_width(second.mean.shape[-1:], first.mean.shape[-1])
    checks.require_same_stack("merge", first.mean.shape[:-1], second.mean.shape[:-1])
    return _traceable(first.mean, _merge, first, second, decay)


@outside_compiled_code
def solve(
    state: Moments,
    n_components: int | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    tol: float = 0.0,
) -> Model:
    """Find the components of the rows that some moments stand for.

    Parameters
    ----------
    state : Moments
        From `moments` and `merge`. NaN and infinity raise, unless the call is traced.
    n_components : int, optional
        How many components to keep. By default, d. Past 20,000 features it must be given.
    center, scale : bool
        As in `fit`.
    tol : float, default=0.0
        As in `fit`.

    Returns
    -------
    Model
        Any components that the rows are too few for are null.
    """
    checks.require_kind(state, Moments)
    settings = _settings(n_components, center, scale, state.mean.ndim > 1, tol)
    return call_on(backend_of(state.mean), lambda: _solve(state, settings))


@outside_compiled_code
def refresh(
    model: Model,
    X: Array | Moments,
    *,
    steps: int = 1,
    center: bool = True,
    scale: bool = False,
    sample_weight: Any = None,
) -> Model:
    """Move a model toward new rows, at a small and fixed cost. The result is approximate.

    The old components are multiplied by the rows' covariance, and the best ones within that span
    are returned. Repeated on the same rows it converges to `fit`, unless the old span misses a
    leading component altogether. It reads no value, so NaN spreads. The noise variance is a
    difference, which rounding can leave wrong by the rows' ε times the total variance.

    Parameters
    ----------
    model : Model
        Its components are the start, and fixed, generic ones take the place of any null.
    X : array of shape (..., n, d), or Moments
        At least two new rows, of the model's stack and features. They may be fewer than the
        components.
    steps : int, default=1
        How many products to take. Each shrinks a component's error by the ratio of the largest
        discarded variance to its own.
    center, scale : bool
        As in `fit`. A model does not remember them, so pass them on each call.
    sample_weight : array of shape (..., n), optional
        As in `fit`. Moments have their weights already.

    Returns
    -------
    Model
        The mean, the scale and the variances are those of the new rows alone. Each component has
        the sign that is nearest the old one's.

    Examples
    --------
    >>> import numpy as np
    >>> model = fit(np.array([[0.0, 0.0], [1.0, 0.0]]), 1)
    >>> refresh(model, np.array([[0.0, 0.0], [3.0, 4.0]])).components.round(6)
    array([[0.6, 0.8]])
    """
    checks.require_kind(model, Model)
    if not checks.is_count(steps, least=1):
        checks.raise_bad_parameter("steps", steps, "an int of at least 1")
    if not isinstance(X, Moments):
        require_dense_array(X)
        checks.require_two_axes(tuple(X.shape))
    elif sample_weight is not None:
        raise ValueError("refresh takes no sample_weight with Moments. Pass it to moments.")
    rows = X.mean[..., None, :] if isinstance(X, Moments) else X
    require_together(rows, model.mean)
    checks.require_width(tuple(rows.shape), model.mean.shape[-1])
    checks.require_same_stack("refresh", model.mean.shape[:-1], rows.shape[:-2])
    if is_complex(model.mean):
        raise complex_error("The model")
    settings = _settings(None, center, scale, rows.ndim > 2)
    if not isinstance(X, Moments):
        settings.require_fittable(*rows.shape[-2:])
    return call_on(backend_of(rows), lambda: _refresh(model, X, sample_weight, settings, steps))


def _refresh(model: Model, X: Any, weights: Any, settings: Settings, steps: int) -> Model:
    with outside_inference_mode():
        if isinstance(X, Moments):
            given: Any = unpacked([*map(stop_gradient, X)])
        else:
            given = dense_source(X, weights, reads_values=False)
        old = map(stop_gradient, (model.components, model.deviations))
        return Model(*refreshed(*old, given, settings, int(steps)))  # type: ignore[call-arg]


def _fit(X: Array, weights: Any, settings: Settings) -> Model:
    widens = has_hidden_float64(backend := backend_of(X), X, weights)
    with outside_inference_mode(), with_float64() if widens else nullcontext():
        if is_complex(X):
            return Model(*fit_complex(X, weights, settings))
        source = dense_source(X, weights)
        source = replace(source, dtype=backend.widest_float) if widens else source
        return _public_model(fit_with_nulls(source, settings))


def _moments(X: Array, weights: Any) -> Moments:
    return Moments(*packed(unchecked_moments(*checked_block(X, weights, reads_values=False))))


def _merge(first: Moments, second: Moments, decay: Any) -> Moments:
    if not isinstance(decay, (int, float)) and is_array(decay):
        return Moments(*merged(first, second, _factor(decay, first)))
    decay = checks.checked_size("decay", decay)
    return Moments(*merged(first, second, None if decay == 1 else decay))


def _traceable(like: Array, function: Callable[..., Moments], *arguments: Any) -> Moments:
    """Call a function that reads no value. A compiled graph needs no settings changed."""
    if is_compiling():
        return function(*arguments)
    return call_on(backend_of(like), partial(function, *arguments))


def _solve(state: Moments, settings: Settings) -> Model:
    with outside_inference_mode():
        return _public_model(solve_with_nulls(unpacked([*map(stop_gradient, state)]), settings))


def _settings(
    n_components: Any, center: Any, scale: Any, batched: bool, tol: Any = 0.0
) -> Settings:
    if not (n_components is None or checks.is_count(n_components)):
        checks.raise_bad_parameter("n_components", n_components, "None or an int of at least 0")
    count = None if n_components is None else int(n_components)
    center, scale = checks.checked_flag("center", center), checks.checked_flag("scale", scale)
    return Settings(count, center, scale, batched, tol=checks.checked_size("tol", tol))


def _factor(decay: Any, state: Moments) -> Any:
    """Shape an array of decays like the sums of the weights. A bad value becomes NaN."""
    backend, stack = backend_of(state.mean), tuple(state.mean.shape[:-1])
    if tuple(decay.shape) not in ((), stack):
        raise ValueError(f"decay must have shape () or {stack}; got {tuple(decay.shape)}.")
    factor = move(stop_gradient(decay), backend, backend.widest_float)[..., None, None]
    return backend.xp.where(factor >= 0, factor, math.nan)


def _projector(model: Model) -> projection.PlainProjector:
    """Let the deviations follow the variances, which users may replace, within their range."""
    xp, held, (k, d) = namespace(model.mean), model.deviations, model.components.shape[-2:]
    # Below this, the square of a deviation loses digits.
    least = 1e-150 if held.dtype == xp.float64 else 1e-18
    least = 2.0**-7 if held.dtype == getattr(xp, "float16", xp) else least
    in_range = ((held > least) | (held == 0)) & xp.isfinite(model.explained_variance)
    roots = safe_sqrt(xp.where(in_range, model.explained_variance, 1.0))
    noise = safe_sqrt(model.noise_variance)
    if 0 < k < d:  # If the noise variance has underflowed, the shares still tell what it was.
        shares, top = model.explained_variance_ratio, held[..., 0]
        left = safe_divide(1 - SHARES_ROUNDING - xp.sum(shares, axis=-1), shares[..., 0] * (d - k))
        noise = xp.where((noise == 0) & (top < 1e3 * least), top * safe_sqrt(left), noise)
    deviations = xp.where(in_range, roots, held)
    return projection.PlainProjector(
        model.components, model.mean, model.mean_low, deviations, noise
    )


def _apply(
    function: Any, model: Model, X: Array, takes_scores: bool, whiten: Any, ridge: Any
) -> Array:
    """Check the arguments of a projection, and run it in the wider of the two float types."""
    checks.require_kind(model, Model)
    if whiten is not False or not (isinstance(ridge, float) and ridge == 0):
        whiten, ridge = checks.checked_whiten(whiten), checks.checked_size("whiten_ridge", ridge)
    require_dense_array(X)
    require_together(X, model.mean)
    checks.require_rows_for(model.components.shape, X.shape, takes_scores)
    if X.ndim == 1 and model.mean.ndim > 1:
        return _apply(function, model, X[None, :], takes_scores, whiten, ridge)[..., 0, :]
    with on_its_device(X):
        own: Any = _projector(model) if whiten else model
        scale = model.scale
        if X.dtype != model.mean.dtype:
            real, dtype = common_types(X, model.mean)
            own = type(own)(*[cast(x, real) if not is_complex(x) else x for x in own])
            wider = {x: cast(getattr(own, x), dtype) for x in ("components", "mean", "mean_low")}
            own, scale = own._replace(**wider), cast(scale, real)
            # The subtraction of the mean can widen X without another copy.
            X = X if function is projection.project and widens_by_itself(X) else cast(X, dtype)
        function = _FUSED[function] if instance_of(X, "jax", "Array") else function
        return function(own, scale, X, whiten, ridge)


# Eagerly, JAX would hold a copy of X for each step.
_FUSED = {x: jittable(x) for x in (projection.project, projection.rebuild)}


# These fields of the solver's model become those of the public one.
_FIELDS = (
    "components",
    "mean",
    "scale",
    "variances",
    "ratios",
    "noise_variance",
    "mean_low",
    "deviations",
)


def _public_model(model: full.Model) -> Model:
    components, *others = (getattr(model, name) for name in _FIELDS)
    # The components are a new array already, and the largest.
    return Model(components, *(compact(x, x.dtype, copy=True) for x in others))
