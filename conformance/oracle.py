"""The accuracy promise, checked against a float64 SVD of the input as stored."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgejsv


class Bounds(NamedTuple):
    deviation: tuple[float, float]  # relative, and times the largest
    residual: tuple[float, float]
    orthogonality: float


FLOAT32 = Bounds((5e-5, 1e-6), (1e-4, 1e-6), 1e-5)
FLOAT64 = Bounds((1e-9, 1e-13), (2e-9, 1e-13), 1e-10)
NO_FLOAT64 = Bounds((1e-4, 1e-5), (2e-4, 1e-5), 1e-4)
WIDEST_TIE = 1e-3  # between a component's largest entries, when its sign is chosen


def bounds_for(dtype, has_float64=True):
    if not has_float64:
        return NO_FLOAT64
    return FLOAT32 if dtype == np.float32 else FLOAT64


class SVD:
    """The reference PCA. It works in units of the largest centred cell."""

    def __init__(self, X, weights=None, *, center=True, scale=False):
        dtype, X = X.dtype, X.astype(np.float64)
        w = np.ones(len(X)) if weights is None else np.asarray(weights, dtype=float)
        X, w = X[w > 0], w[w > 0, None]
        self.shape = X.shape
        divisor = w.sum() - min(1, (w * w).sum() / w.sum())
        self.mean, centred = np.zeros(X.shape[1]), X
        for _ in range(2 * center):  # the second step finds what rounding hid
            step = (centred * (w / w.sum())).sum(axis=0)
            self.mean, centred = self.mean + step, centred - step
        A = centred * np.sqrt(w / divisor)
        self.scale = np.ones(X.shape[1])
        if scale:
            spacing = np.spacing(abs(self.mean).astype(dtype)).astype(float)
            with np.errstate(all="ignore"):
                constant = center & (np.sum((A / spacing) ** 2, axis=0) <= 0.5)
            A = np.where(constant, 0, A)
            sizes = np.where(A.any(axis=0), abs(A).max(axis=0), 1)
            self.scale = np.where(A.any(axis=0), np.linalg.norm(A / sizes, axis=0), 1)
            self.scale = self.scale * sizes
        self.unit = abs(A / self.scale).max() or 1.0
        self.A = A / self.scale / self.unit
        self.cell_sizes = abs(X).max(axis=0) / self.scale / self.unit
        _, self.deviations, self.axes = np.linalg.svd(self.A, full_matrices=False)
        self.standardised = centred / self.scale
        self.root_divisor = np.sqrt(divisor / min(1, (w * w).sum() / w.sum()))

    @property
    def variances(self):
        return (self.deviations * self.unit) ** 2

    def by_jacobi(self):
        """Variances and axes whose errors scale with each column's own size."""
        padded = np.pad(self.A, [(0, max(self.shape[1] - self.shape[0], 0)), (0, 0)])
        sizes, _, axes, scaling, _, status = dgejsv(padded, joba=0, jobu=0, jobv=0, jobr=0, jobp=0)
        assert status == 0
        count, sizes = min(self.shape), sizes * scaling[1] / scaling[0]
        return (sizes[:count] * self.unit) ** 2, axes.T[:count]


def assert_accurate(pca, X, weights=None, *, lib=None):
    """Hold a PCA fitted on X (numpy, in the type it was fitted in) to the promise."""
    host = lib.host if lib else np.asarray
    bounds = bounds_for(X.dtype, lib is None or lib.has_float64)
    svd = SVD(X, weights, center=pca.center, scale=pca.scale)
    V = _checked_components(pca, svd, bounds, host)
    (k, d), (relative, absolute) = V.shape, bounds.deviation
    expected, top = svd.deviations[:k], svd.deviations[0]
    found = host(pca.singular_values_).astype(float) / svd.unit / svd.root_divisor

    # A null is held to the rounding of the stored cells, where that is the coarser.
    rounding = 4 * np.finfo(X.dtype).eps * np.linalg.norm(svd.cell_sizes)
    allowed = relative * expected + absolute * top
    allowed = np.where(found == 0, np.maximum(allowed, rounding), allowed)
    assert np.all(abs(found - expected) <= allowed), max(abs(found - expected) / allowed)

    residuals = np.linalg.norm(V @ svd.A.T @ svd.A - found[:, None] ** 2 * V, axis=1)
    allowed = bounds.residual[0] * expected**2 + bounds.residual[1] * top**2
    allowed = np.where(found == 0, np.maximum(allowed, rounding**2), allowed)
    assert np.all(residuals <= allowed), max(residuals / allowed)

    total = np.sum(svd.deviations**2) or 1.0
    ratios = host(pca.explained_variance_ratio_)
    assert_close(ratios, found**2 / total, rtol=4 * relative, atol=1e-30)
    mean_error = abs(host(pca.mean_) - svd.mean) / svd.scale / svd.unit
    assert np.all(mean_error <= np.finfo(X.dtype).eps * svd.cell_sizes + absolute * top)
    assert_close(host(pca.scale_), svd.scale, rtol=relative)

    if 1e-12 < svd.unit < 1e12:  # beyond that, variances may leave the type's range
        variances = host(pca.explained_variance_)
        assert_close(variances, (found * svd.unit) ** 2, rtol=relative / 10, atol=1e-37)
        noise = np.sqrt(np.sum(svd.deviations[k:] ** 2) / max(d - k, 1))
        reported = np.sqrt(float(host(pca.noise_variance_))) / svd.unit
        allowed = max(relative * noise + absolute * top, rounding * (reported == 0))
        assert abs(reported - noise) <= allowed, abs(reported - noise) / allowed
    return svd


def assert_one_read_accurate(pca, X, weights=None, *, lib=None):
    """For streams, merges and Dask: 1e-8 λ + 1e-13 min(λ₁, (Σ|v|σ)²), then rounded."""
    if lib and not lib.has_float64:
        return assert_accurate(pca, X, weights, lib=lib)
    host = lib.host if lib else np.asarray
    svd = SVD(X, weights, center=pca.center, scale=pca.scale)
    V = _checked_components(pca, svd, bounds_for(X.dtype), host)
    found, (k, d) = host(pca.explained_variance_), V.shape
    (variances, axes), epsilon = svd.by_jacobi(), np.finfo(X.dtype).eps
    expected, top = variances[:k], variances[0]
    reach = (abs(axes) @ np.linalg.norm(svd.A, axis=0) * svd.unit) ** 2
    floors = 1e-13 * np.minimum(top, reach)
    assert found.dtype == X.dtype
    found, relative, floor = found.astype(float), 1e-8 + float(epsilon), 1e-13 * top
    # A null comes last, after the quiet columns that have less than its own rounding.
    rounding = (4 * epsilon * abs(axes) @ svd.cell_sizes * svd.unit) ** 2
    may_be_null = variances <= np.maximum(floors, rounding)
    unmatched = list(found[found > 0])
    for variance, own_floor, null in zip(variances, floors, may_be_null, strict=True):
        near = unmatched and abs(unmatched[0] - variance) <= relative * variance + own_floor
        # The cut must lie a little under the floor, or a null would miss the bound.
        if near and unmatched[0] > 0.9 * own_floor:
            del unmatched[0]
        else:
            assert null or (not unmatched and found.all()), (found, variances)
    assert not unmatched, "not null"
    residuals = V @ svd.A.T @ svd.A * svd.unit**2 - found[:, None] * V
    allowed = 1e-8 * expected + floor + 2 * epsilon * top
    assert np.all(np.linalg.norm(residuals, axis=1) <= allowed)

    # Twice the bound, since each side of these was rounded on its own.
    squares = (host(pca.singular_values_).astype(float) / svd.root_divisor) ** 2
    assert_close(squares, found, rtol=2 * relative)
    ratios = host(pca.explained_variance_ratio_)
    assert_close(ratios, found / (svd.variances.sum() or 1.0), rtol=2 * relative)

    discarded = np.argsort(may_be_null, kind="stable")[k:]
    noise = variances[discarded].sum() / max(d - k, 1)
    slack = np.where(may_be_null, np.maximum(floors, variances), floors)[discarded]
    assert_close(host(pca.noise_variance_), noise, rtol=relative, atol=max(slack, default=0))
    assert_close(host(pca.mean_), svd.mean, rtol=4 * epsilon, atol=1e-12 * svd.unit)
    assert_close(host(pca.scale_), svd.scale, rtol=relative)
    return svd


def _checked_components(pca, svd, bounds, host):
    """The components, if they are as many as was asked, orthonormal and signed."""
    V = host(pca.components_).astype(float)
    k, rule = len(V), pca.n_components
    assert (pca.n_samples_, pca.n_features_in_) == svd.shape
    assert V.shape == (pca.n_components_, svd.shape[1])
    if rule is None or isinstance(rule, int | np.integer):
        assert k == (min(svd.shape) if rule is None else rule)
    elif not isinstance(rule, str) and svd.deviations.any():
        shares = np.cumsum(np.r_[0, svd.deviations**2]) / np.sum(svd.deviations**2)
        margin = 4 * bounds.deviation[0]  # that of a ratio
        assert k > 0
        assert shares[k - 1] - margin <= rule < shares[k] + margin
    assert abs(V @ V.T - np.eye(k)).max(initial=0) <= bounds.orthogonality
    least_tied = (1 - WIDEST_TIE - bounds.orthogonality) * abs(V).max(axis=1)
    assert np.all(V.max(axis=1) >= least_tied), "a largest entry is negative"
    return V


def assert_route(pca, *, may_hand_over=False):
    """A route that was asked for by name is the one that ran.

    Krylov may hand a low-rank, flat or steep spectrum to `eigh` of the smaller matrix.
    """
    dense = "gram_eigh" if pca.n_features_in_ > pca.n_samples_ else "covariance_eigh"
    if pca.svd_solver in ("krylov", "arpack", "randomized"):
        assert pca.solver_ in (["krylov", dense] if may_hand_over else ["krylov"])
    elif pca.svd_solver != "auto":
        assert pca.solver_ == (dense if pca.svd_solver == "full" else pca.svd_solver)


def assert_close(found, expected, *, rtol=0.0, atol=0.0):
    assert np.shape(found) == np.shape(expected) or np.ndim(expected) == 0
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol, equal_nan=False)


def signed(axes):
    """Rows with their largest entry positive."""
    largest = np.take_along_axis(axes, abs(axes).argmax(axis=1)[:, None], axis=1)
    return axes * np.sign(largest)


def slack(dtype):
    """For comparing results that are each a few roundings from the truth."""
    return 2e-4 if dtype == np.float32 else 1e-9
