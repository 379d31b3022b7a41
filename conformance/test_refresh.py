"""`functional.refresh`, against a step of subspace iteration on the rows of a float64 SVD."""

import numpy as np
import pytest

from anypca import functional as F

from . import datasets
from .oracle import SVD, assert_close, bounds_for, slack
from .test_functional import OPTIONS, assert_model_of, member, on_host

N, D, K = 80, 12, 3


def rows(dtype, seed=0, n=N, d=D):
    return datasets.spread(n, d, 0.5 ** np.arange(D), mean=5, seed=seed).astype(dtype)


def refreshed(lib, old, X, weights, streamed, **options):
    if streamed:
        return F.refresh(old, F.moments(lib.array(X), weights), **options)
    return F.refresh(old, lib.array(X), sample_weight=weights, **options)


@pytest.fixture(params=[False, True], ids=["rows", "moments"])
def streamed(request):
    return request.param


@pytest.mark.main_path
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("steps", [1, 2])
def test_it_gives_the_best_components_in_the_span_of_its_products(
    lib, dtype, streamed, steps, options
):
    X, weights = rows(dtype, seed=5), np.arange(N) % 3 if steps == 2 else None
    old = F.fit(lib.array(rows(dtype)), K)
    found = on_host(lib, refreshed(lib, old, X, weights, streamed, steps=steps, **options))

    svd, before = SVD(X, weights, **options), lib.host(old.components)
    covariance, basis = svd.A.T @ svd.A * svd.unit**2, before.T
    for _ in range(steps):
        basis = np.linalg.qr(covariance @ basis)[0]
    variances, mix = np.linalg.eigh(basis.T @ covariance @ basis)
    axes, close = (basis @ mix).T[::-1], 50 * slack(dtype)
    assert_close(found.components, axes * np.sign(np.sum(axes * before, 1))[:, None], atol=close)
    assert_close(found.explained_variance, variances[::-1], rtol=close)
    assert_close(found.deviations**2, variances[::-1], rtol=close)
    assert_close(found.explained_variance_ratio, variances[::-1] / covariance.trace(), rtol=close)
    assert_close(found.noise_variance, (covariance.trace() - variances.sum()) / (D - K), rtol=close)
    assert_close(found.mean, svd.mean, rtol=slack(dtype))
    assert_close(found.scale, svd.scale, rtol=slack(dtype))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in on_host(lib, old)]


HARD = {
    "plain": lambda X, _: X,
    "offset": lambda X, _: X + 1e3,
    "huge": lambda X, extreme: X * extreme,
    "tiny": lambda X, extreme: X / extreme,
    "a large constant": lambda X, _: np.where(np.arange(X.shape[1]) == 2, 1.7e9, X),
}


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("case", HARD)
def test_it_converges_to_the_fit(lib, dtype, streamed, case, scale):
    X = HARD[case](rows(float, seed=5), 1e25 if dtype == np.float32 else 1e200).astype(dtype)
    model = F.fit(lib.array(rows(dtype)), K)
    for _ in range(3):
        model = refreshed(lib, model, X, None, streamed, steps=12, scale=scale)
    assert_model_of(lib, on_host(lib, model), X, scale=scale)


@pytest.mark.arithmetic
@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize("weighted", [False, True])
def test_it_converges_on_many_blocks_of_float32(lib, case, weighted):
    X = HARD[case](rows(float, 5, 3000, 400), 1e25).astype(np.float32)
    weights, given = np.arange(3000) % 3 if weighted else None, X.copy()
    if weighted:
        given[weights == 0] = np.nan
    model = F.fit(lib.array(rows(np.float32, 0, 50, 400)), K)
    model = F.refresh(model, lib.array(given), steps=10, sample_weight=weights)
    assert_model_of(lib, on_host(lib, model), X, weights)


@pytest.mark.arithmetic
@pytest.mark.parametrize("case", ["units", "uncentred", "rotated"])
def test_faint_components_stay_where_the_fit_put_them(lib, dtype, streamed, case):
    """Their variances are below the rounding of one `eigh` in the rows' own type."""
    faint, center = 1e-4 if dtype == np.float32 else 1e-9, case != "uncentred"
    X = datasets.spread(N, D, faint * 0.6 ** np.arange(D))
    strong = datasets.noise(N, 1) * (np.arange(D) == 2 if case == "units" else D**-0.5)
    X = (X + (strong if center else D**-0.5)).astype(dtype)
    model = F.fit(lib.array(X), K, center=center)
    for _ in range(3):
        model = refreshed(lib, model, X, None, streamed, center=center)
    found, svd = on_host(lib, model), SVD(X, center=center)
    # A covariance matrix holds a mixture of large columns only to their own rounding.
    is_lost = streamed and case == "rotated" and (dtype != np.float32 or not lib.has_float64)
    kept = 1 if is_lost else K
    assert_close(found.explained_variance, svd.variances[:K] * (np.arange(K) < kept), rtol=1e-2)
    cosines = np.sum(found.components * svd.axes[:K], axis=1)
    assert_close(abs(cosines[:kept]), np.ones(kept), atol=1e-3)


def test_many_nulls_about_a_rounded_mean_leave_the_other_variances(lib, dtype, streamed):
    for seed in range(12):
        X = datasets.spread(N, 40, [1, 0.3], mean=3, seed=seed).astype(dtype)
        found = refreshed(lib, F.fit(lib.array(X), 16), X, None, streamed, steps=3)
        expected = [*SVD(X).variances[:2], *[0] * 14]
        assert_close(lib.host(found.explained_variance), expected, rtol=slack(dtype))


def test_signs_follow_the_old_model(lib, dtype):
    X, signs = lib.array(rows(dtype)), np.array([[-1], [1], [-1]], dtype)
    model = F.fit(X, K)
    flipped = lib.host(model.components) * signs
    found = F.refresh(model._replace(components=lib.array(flipped)), X)
    assert_close(lib.host(found.components), flipped, atol=10 * slack(dtype))


@pytest.mark.parametrize("k", [0, 5, D])
@pytest.mark.parametrize("center", [True, False])
def test_a_low_rank_gives_orthonormal_nulls_which_start_again(lib, dtype, streamed, k, center):
    stack = np.stack([rows(dtype, seed) for seed in range(5)])
    stack[4] = 0
    weights = np.arange(N) < np.array([[N], [3], [1], [0], [N]])
    model = F.fit(lib.array(stack[::-1]), k, center=center)
    model = refreshed(lib, model, stack, weights, streamed, center=center)
    found, bounds = on_host(lib, model), bounds_for(dtype, lib.has_float64)
    overlaps = found.components @ found.components.mT
    assert_close(overlaps, np.tile(np.eye(k), (5, 1, 1)), atol=bounds.orthogonality)
    assert all(np.isfinite(x).all() for x in found)
    live = np.count_nonzero(found.explained_variance, axis=1).tolist()
    assert live[1:] == [min(k, 3 - center), 0, 0, 0]
    assert np.count_nonzero(found.explained_variance_ratio, axis=1).tolist() == live

    X = np.stack(
        [datasets.spread(N, D, 0.7 ** np.arange(D) + 0.5 * (np.arange(D) < 5))] * 5
    ).astype(dtype)
    found = on_host(lib, refreshed(lib, model, X, None, streamed, steps=25))
    for i in range(5 * (k > 0)):
        assert_model_of(lib, member(found, i), X[i])


@pytest.mark.parametrize("scale", [False, True])
def test_the_rounding_of_a_total_stays_null(lib, dtype, streamed, scale):
    X = (datasets.noise(200, 4) + 100).astype(dtype)
    X[:, 2], X[:, 3] = X[:, 0] + X[:, 1], 1e30
    found = refreshed(lib, F.fit(lib.array(X), 3), X, None, streamed, scale=scale)
    expected = [*SVD(X[:, :3], scale=scale).variances[:2], 0]
    assert_close(lib.host(found.explained_variance), expected, rtol=1e-4)


def test_the_rounding_of_a_constant_is_no_component(lib, streamed):
    if not lib.has_float64:
        pytest.skip("needs float64")
    X = datasets.noise(50, 3)
    X[:, 2] = 1e17 / 3
    X[::2, 2] = np.nextafter(X[0, 2], np.inf)
    found = refreshed(lib, F.fit(lib.array(X), 3), X, None, streamed)
    assert_close(lib.host(found.explained_variance), [*SVD(X[:, :2]).variances, 0], rtol=1e-10)


def test_nulls_leave_the_axes_that_they_lay_on(lib, dtype):
    """Multiplying the old components would never reach the new rows' columns."""
    X = rows(dtype) * (np.arange(D) >= 6)
    blank = F.fit(lib.array(np.zeros((N, D), dtype)), K)
    blank = blank._replace(components=lib.array(np.eye(K, D), dtype))
    assert_model_of(lib, on_host(lib, F.refresh(blank, lib.array(X), steps=30)), X)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_spreads_within_its_own_matrix(lib, dtype, streamed, bad):
    stack = np.stack([rows(dtype, seed) for seed in range(2)])
    model, stack[0, 4, 2] = F.fit(lib.array(stack), K), bad
    found = on_host(lib, refreshed(lib, model, stack, None, streamed))
    assert np.isnan(found.components[0]).all()
    assert np.isnan([found.explained_variance[0], found.explained_variance_ratio[0]]).all()
    assert_model_of(lib, member(found, 1), stack[1])


def test_bad_shapes_types_and_parameters(lib):
    X = lib.array(rows(np.float32))
    model, state = F.fit(X, K), F.moments(X)
    for error, text, call in [
        *[
            (ValueError, "steps must be", lambda x=x: F.refresh(model, X, steps=x))
            for x in (0, 1.0, True)
        ],
        (ValueError, "scale must be", lambda: F.refresh(model, X, scale="yes")),
        (ValueError, "needs rows and columns", lambda: F.refresh(model, X[0, :])),
        (ValueError, "0 sample", lambda: F.refresh(model, X[:0, :])),
        (ValueError, "1 sample", lambda: F.refresh(model, X[:1, :], center=False)),
        (ValueError, "5 features, but PCA is expecting 12", lambda: F.refresh(model, X[:, :5])),
        (ValueError, "5 features", lambda: F.refresh(model, F.moments(X[:, :5]))),
        (ValueError, "stacks of one shape", lambda: F.refresh(model, X[None, ...])),
        (ValueError, "one weight per row", lambda: F.refresh(model, X, sample_weight=np.ones(3))),
        (ValueError, "no sample_weight", lambda: F.refresh(model, state, sample_weight=np.ones(N))),
        (TypeError, "takes dense arrays", lambda: F.refresh(model, [[1.0] * D] * 2)),
        (TypeError, "Expected an anypca.functional.Model", lambda: F.refresh(state, X)),
    ]:
        with pytest.raises(error, match=text):
            call()
