"""Streams that are long and wide enough to take float32 products.

They are held to the float32 row of the accuracy table, for all their components.
"""

import io

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, bounds_for
from .test_rounding import coin_flips

N, D = 10_240, 320


def streamed(lib, X, weights=None, count=2, **parameters):
    pca = PCA(**parameters)
    for rows in np.array_split(np.arange(len(X)), count):
        own = None if weights is None else weights[rows]
        pca.partial_fit(lib.array(X[rows]), sample_weight=own)
        getattr(pca, "n_samples_", None)  # This empties the buffer, so each batch is checked alone.
    return pca


def nulls(lib, pca):
    return np.count_nonzero(lib.host(pca.singular_values_) == 0)


@pytest.fixture(scope="module")
def activations():
    return datasets.like_activations(N, D)


@pytest.fixture(scope="module")
def halves(lib, activations):
    return [streamed(lib, X, count=1) for X in np.split(activations, 2)]


@pytest.mark.main_path
def test_a_short_stream_of_activations(lib):
    X = np.tile(datasets.like_activations(400, 300), (2, 1))
    pca = streamed(lib, X)
    assert_accurate(pca, X, lib=lib)
    assert nulls(lib, pca) == 1


@pytest.mark.arithmetic
@pytest.mark.parametrize(
    "later", [{}, {"scale": True}, {"center": False}, {"n_components": 5}], ids=str
)
def test_activations_after_a_merge_and_a_refit(lib, activations, halves, later):
    halves[0].save(file := io.BytesIO())
    first = PCA.load(io.BytesIO(file.getvalue())).to(lib.module, device=lib.device)
    pca = first.merge(halves[1]).refit(**later)
    assert_accurate(pca, activations, lib=lib)
    assert nulls(lib, pca) == (later in ({}, {"scale": True}))


def test_weights_and_a_half_life(lib, activations):
    weights = np.arange(N) % 4 / 2
    later = np.cumsum((weights > 0)[::-1])[::-1] - (weights > 0)
    pca = streamed(lib, activations, weights, half_life=3000)
    assert_accurate(pca, activations, weights * 2 ** (-later / 3000), lib=lib)
    assert nulls(lib, pca) == 1


def test_columns_in_any_units_are_kept_and_a_total_of_quiet_ones_is_null(lib):
    X = datasets.decaying(N, D, mean=0) * np.geomspace(1e4, 1e-4, D)
    X[:, -3:] /= 1e4
    X = X.astype(np.float32)
    X[:, 1], X[:, -1] = 0, X[:, -3] + X[:, -2]
    found = lib.host(streamed(lib, X).explained_variance_)
    expected = SVD(X).by_jacobi()[0]
    relative = 2 * bounds_for(X.dtype, lib.has_float64).deviation[0]
    assert_close(found, np.r_[expected[:-2], 0, 0], rtol=relative)


@pytest.mark.parametrize("quiet", [1e-2, 1e-3, 1e-12])
def test_quiet_columns_are_kept_beside_a_dependence_among_loud_ones(lib, quiet):
    if quiet / 2 < 1e-7 * 1e4 and not lib.has_float64:
        pytest.skip("without float64, columns below the null's rounding are not promised")
    X = datasets.noise(N, D).astype(np.float32) * np.float32(1e4)
    X[:, 2], X[:, -2:] = X[:, 0], datasets.noise(N, 2, seed=1) * [quiet, quiet / 2]
    found = lib.host(streamed(lib, X).explained_variance_)
    # The null's rounding is one more variable, which by chance explains a few parts in N of these.
    expected = SVD(np.delete(X, 2, axis=1)).by_jacobi()[0][-2:]
    assert_close(found[-3:], np.r_[expected, 0], rtol=10 / N)


@pytest.mark.parametrize("change", ["a null", "outliers", "a far mean", "tiny units"])
def test_a_later_batch_that_is_unlike_the_first(lib, change):
    X = datasets.decaying(N, D, mean=0).astype(np.float32)
    first, later = np.split(X, 2)
    if change == "a null":  # The later rows then outweigh the first.
        first *= 1e-4
        later[:, 0] = later[:, 1] - later[:, 2]
    elif change == "outliers":
        later[1:3, :2] = [[3000, 2900], [2900, 3000]]
    elif change == "a far mean":
        later += 1000
    else:
        later[:, 0] *= 1e-25
        first[:, 0] = 0
    pca = streamed(lib, X, scale=change == "tiny units")
    assert_accurate(pca, X, lib=lib)
    assert nulls(lib, pca) == 0


def test_sums_of_a_few_values(lib):
    X = coin_flips(0, 16_384, 128)
    assert_accurate(streamed(lib, X), X, lib=lib)


def test_a_bad_batch_is_refused_and_the_stream_goes_on(lib, activations, halves):
    pca, bad = PCA().merge(halves[0]), activations[N // 2 :].copy()
    bad[7, 9] = np.nan
    with pytest.raises(ValueError, match="NaN or infinity in column 9"):
        pca.partial_fit(lib.array(bad))
    assert_accurate(pca, activations[: N // 2], lib=lib)


@pytest.mark.arithmetic
@pytest.mark.parametrize("how", ["fit", "stream"])
@pytest.mark.parametrize(
    ("n", "levels", "groups"), [(4500, 100, 1), (9000, 10, 12), (9000, 200, 1)]
)
def test_each_one_hot_group_leaves_a_null(lib, how, n, levels, groups):
    picks = np.random.default_rng(0).integers(levels, size=(n, groups))
    X = np.eye(levels, dtype=np.float32)[picks].reshape(n, -1)
    pca = PCA().fit(lib.array(X)) if how == "fit" else streamed(lib, X, count=n // 4500)
    assert_accurate(pca, X, lib=lib)
    assert nulls(lib, pca) == groups


def test_a_later_batch_whose_squares_underflow(lib):
    X = datasets.noise(9000, 200).astype(np.float32)
    X[:, 0] *= np.repeat([0, 1e-23], 4500)
    assert_accurate(streamed(lib, X, scale=True), X, lib=lib)


@pytest.mark.parametrize("case", ["a dead column", "a loud first row", "a light loud row"])
def test_weights_that_span_more_than_float32_does(lib, case):
    X, weights = datasets.noise(4000, 64).astype(np.float32), 0.5 ** (np.arange(4000)[::-1] / 25)
    if case == "a dead column":
        X[50:, 0] = 0
    else:
        X[0] = 1e15
    if case == "a light loud row":
        pca = streamed(lib, X, weights := np.r_[1e-30, np.ones(3999)], count=1)
    else:
        pca = streamed(lib, X, count=1, half_life=25, scale=case == "a dead column")
    assert_accurate(pca, X, weights, lib=lib)
