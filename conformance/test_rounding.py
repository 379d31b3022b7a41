"""Float32 data on which the rounding errors of a product add up, and do not cancel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close


def linked(rng, n, copies, others, share_changed=0.002, discrete=True):
    """Two groups of equal columns that nearly agree, and some columns of noise."""
    z = rng.integers(0, 3, (n, 1)) if discrete else rng.normal(size=(n, 1))
    changed = z + (rng.random((n, 1)) < share_changed)
    groups = [np.tile(0.6 * z, copies), np.tile(0.61 * changed, copies)]
    return np.hstack([*groups, 0.2 * rng.normal(size=(n, others))])


def assert_fits(lib, X, k=2, **parameters):
    X = X.astype(np.float32)
    assert_accurate(PCA(k, **parameters).fit(lib.array(X)), X, lib=lib)


@pytest.mark.parametrize("solver", ["full", "krylov"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_linked_genotypes(lib, solver, offset):
    X = linked(np.random.default_rng(0), 8192, 150, 100) + offset
    assert_fits(lib, X, svd_solver=solver)


@pytest.mark.parametrize("solver", ["full", "krylov"])
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("rows_are_equal", [False, True])
def test_equal_columns_or_rows_in_nearly_square_data(lib, solver, seed, rows_are_equal):
    X = linked(np.random.default_rng(seed), 1500, 500, 400, 0.004)
    assert_fits(lib, X.T if rows_are_equal else X, svd_solver=solver)


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_axis_of_wide_data_takes_in_none_of_the_strong_one(lib, seed):
    rng = np.random.default_rng(seed)
    z, y = rng.normal(size=(2, 1, 1600))
    groups = [np.tile(row, (500, 1)) for row in (z, z + 0.03 * y)]
    assert_fits(lib, np.vstack([*groups, 0.1 * rng.normal(size=(500, 1600))]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", [37, 54, 59])  # the worst of 100, on numpy and torch
def test_outliers_that_swallow_the_terms_after_them(lib, transposed, seed):
    rng = np.random.default_rng(seed)
    X = 2.0 * (rng.random((8192, 100)) < 0.5)
    share = rng.uniform(0.62, 0.68)
    X[1:3, :2] = rng.uniform(2000, 9000) * np.array([[1, share], [share, 1]])
    assert_fits(lib, X.T if transposed else X)


@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**16),
    copies=st.sampled_from([20, 110, 150]),
    share_changed=st.floats(0.001, 0.05),
    discrete=st.booleans(),
    flips=st.booleans(),
    scale=st.booleans(),
)
def test_equal_columns_keep_the_promise(lib, seed, copies, share_changed, discrete, flips, scale):
    rng = np.random.default_rng(seed)
    X = linked(rng, 3000, copies, 400 - 2 * copies, share_changed, discrete)
    # A sign or a power of two does not change how a column rounds.
    X = X * rng.choice([-2, -1, 1, 2], 400) if flips else X
    assert_fits(lib, rng.permutation(X, axis=1), scale=scale)


def coin_flips(seed, n=8192, d=100):
    """Columns of 0 and 1, of which two are equal in four rows of five."""
    rng = np.random.default_rng(seed)
    X = rng.random((n, d)) < 0.5
    X[:, 1] = X[:, 0] ^ (rng.random(n) < 0.2)
    return X.astype(np.float32)


@pytest.mark.arithmetic
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("k", [2, None])
def test_long_sums_of_a_few_values(lib, seed, k):
    assert_fits(lib, coin_flips(seed), k)


@pytest.mark.arithmetic
@pytest.mark.parametrize("seed", range(2))
def test_long_sums_of_a_few_values_in_wide_data(lib, seed):
    assert_fits(lib, coin_flips(seed).T, None)


@pytest.mark.main_path
@pytest.mark.parametrize("mean", [0, 1e5])
@pytest.mark.parametrize("whiten", [False, "zca"])
def test_rows_are_projected_with_all_the_digits_of_float32(lib, mean, whiten):
    X = (datasets.decaying(400, 300, mean=0) * 8 + mean).astype(np.float32)
    pca, svd = PCA(4, whiten=whiten), SVD(X)
    scores = pca.fit_transform(lib.array(X))
    # With the model's own axes, this judges the products alone.
    V, sizes = lib.host(pca.components_).astype(float), np.sqrt(svd.variances[:4])
    expected = svd.standardised @ V.T
    rebuilt, close = expected @ V, {"atol": 1e-5 * sizes[0]}
    assert_close(lib.host(pca.residuals(lib.array(X))), svd.standardised - rebuilt, **close)
    found = lib.host(pca.inverse_transform(scores))
    assert_close(found, rebuilt + svd.mean, rtol=2**-23, **close)
    if whiten:
        expected, close = expected / sizes @ V, {"atol": 1e-5}
    assert_close(lib.host(scores), expected, **close)


@pytest.mark.arithmetic
@pytest.mark.parametrize("shape", [(1500, 1400), (1400, 1500)])
def test_krylov_on_rows_with_a_large_mean(lib, shape):
    assert_fits(lib, 8 * datasets.decaying(*shape, mean=0) + 1e5, svd_solver="krylov")


@pytest.mark.arithmetic
@pytest.mark.parametrize("shape", [(4000, 300), (4000, 100), (200, 2000)])
@pytest.mark.parametrize("k", [8, None])
def test_activations(lib, shape, k):
    X = datasets.like_activations(*shape)
    assert_fits(lib, X, k)


@pytest.mark.arithmetic
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("seed", [12, 14, 21])  # among the worst of 30
def test_two_outliers_before_rows_of_a_few_values(lib, how, seed):
    rng, X = np.random.default_rng(seed), coin_flips(seed, 16_384, 40)
    X *= rng.uniform(1, 2)
    share = rng.uniform(0.66, 0.7)
    X[1:3, :2] = rng.uniform(2000, 4000) * np.array([[1, share], [share, 1]])
    assert_accurate(getattr(PCA(), how)(lib.array(X)), X, lib=lib)


@pytest.mark.arithmetic
@pytest.mark.parametrize("unit", [1e-30, 1e-22, 1e19, 1e30])
@pytest.mark.parametrize("shape", [(150, 1000), (1000, 150)])
def test_steep_data_in_extreme_units(lib, unit, shape):
    assert_fits(lib, datasets.planted(*shape, 3, 0.03) * unit, None)


@pytest.mark.parametrize("shape", [(3000, 64), (150, 1000)])
def test_loud_rows_of_tiny_weight(lib, float64, shape):
    X, weights = datasets.noise(*shape).astype(np.float32), np.ones(shape[0])
    X[::2], weights[::2] = X[::2] * 1e15, 1e-30
    assert_accurate(PCA().fit(lib.array(X), sample_weight=weights), X, weights, lib=lib)
