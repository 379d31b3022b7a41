"""Float32 data on which the rounding errors of a product add up, and do not cancel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anypca import PCA

from .oracle import assert_accurate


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
def test_equal_columns_keep_the_promise(
    lib, seed, copies, share_changed, discrete, flips, scale
):
    rng = np.random.default_rng(seed)
    X = linked(rng, 3000, copies, 400 - 2 * copies, share_changed, discrete)
    # A sign or a power of two does not change how a column rounds.
    X = X * rng.choice([-2, -1, 1, 2], 400) if flips else X
    assert_fits(lib, rng.permutation(X, axis=1), scale=scale)
