"""Kinds of input that PCA implementations are known to get wrong."""

from fractions import Fraction

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_iris

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, assert_route, bounds_for, signed, slack

TALL_AND_WIDE = [(1500, 100), (100, 1500)]


def test_float32_with_a_large_offset(lib):
    X = (datasets.noise(2000, 4) * [3, 2, 1, 0.5] + 1e4).astype(np.float32)
    pca = PCA().fit(lib.array(X))
    svd = assert_accurate(pca, X, lib=lib)
    assert_close(lib.host(pca.explained_variance_), [9, 4, 1, 0.25], rtol=0.1)
    scores = lib.host(pca.transform(lib.array(X)))
    assert_close(scores, svd.standardised @ signed(svd.axes).T, atol=2e-5)


def test_float64_timestamps(lib, float64):
    X = datasets.noise(300, 3) * [3, 2, 1] + 1.7e9
    assert_accurate(PCA().fit(lib.array(X)), X, lib=lib)


@pytest.mark.parametrize(
    "shape", [pytest.param((400, 300), marks=pytest.mark.main_path), (300, 400)]
)
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "krylov"])
def test_large_offsets_on_every_route(lib, dtype, shape, solver):
    offset = 1e3 if dtype == np.float32 else 1.7e9
    X = datasets.decaying(*shape, mean=offset).astype(dtype)
    pca = PCA(4, svd_solver=solver).fit(lib.array(X))
    assert_route(pca)
    assert_accurate(pca, X, lib=lib)


def test_the_mean_of_a_million_equal_rows(lib):
    pca = PCA().fit(lib.array(np.full((1_000_000, 2), 1000.1), np.float32))
    assert np.all(lib.host(pca.mean_) == np.float32(1000.1))
    assert not lib.host(pca.explained_variance_).any()


@pytest.mark.parametrize("kind", ["sorted", "drifting", "periodic", "first row far"])
def test_rows_in_an_awkward_order(lib, kind):
    X = datasets.decaying(150_001, 16)
    if kind == "sorted":
        X = X[np.argsort(X[:, 0])]
    elif kind == "drifting":
        X[:, :3] += np.linspace(0, 1000, len(X))[:, None]
    elif kind == "periodic":  # what an evenly spaced sample of rows would see
        X[:: int(len(X) ** 0.5) // 2] += 30
    else:
        X[0] += 1e4
    X = X.astype(np.float32)
    assert_accurate(PCA().fit(lib.array(X)), X, lib=lib)


@pytest.mark.parametrize("value", [1.0, 0.137])
@pytest.mark.parametrize("share_flipped", [0.1, 0.03, 0.01, 0.008, 0.003])
def test_repeated_values_do_not_bias_the_sums(lib, value, share_flipped):
    rng = np.random.default_rng(0)
    bits = (rng.random((50_000, 1)) < 0.3) ^ (rng.random((50_000, 60)) < share_flipped)
    X = (bits * value).astype(np.float32)
    assert_accurate(PCA().fit(lib.array(X)), X, lib=lib)


@pytest.mark.parametrize("shape", TALL_AND_WIDE)
@pytest.mark.parametrize("k", [None, 3, 60])
def test_a_graded_spectrum(lib, dtype, shape, k):
    smallest = 1e-4 if dtype == np.float32 else 1e-10
    X = datasets.spread(*shape, np.geomspace(1, smallest, 80)).astype(dtype)
    pca = PCA(k).fit(lib.array(X))
    assert_accurate(pca, X, lib=lib)
    assert np.count_nonzero(lib.host(pca.explained_variance_)) == (k or 80)


@pytest.mark.parametrize("shape", [(400, 300), (300, 400)])
@pytest.mark.parametrize("solver", ["auto", "krylov"])
@pytest.mark.parametrize("level", [1e-2, 1e-4])
def test_a_small_tail_keeps_its_digits(lib, dtype, shape, solver, level):
    level = level if dtype == np.float32 else level**2
    X = datasets.spread(*shape, [4, 3, 2, 1]) + level * datasets.noise(*shape, seed=5)
    pca = PCA(4, svd_solver=solver).fit(lib.array(X, dtype))
    assert_route(pca, may_hand_over=True)  # steep
    assert_accurate(pca, X.astype(dtype), lib=lib)
    assert_close(lib.host(pca.noise_variance_), level**2, rtol=0.05)


@pytest.mark.parametrize("copies", [1, 4])
def test_unscaled_breast_cancer(lib, dtype, copies):
    X = np.tile(load_breast_cancer().data, (copies, 1)).astype(dtype)
    pca = PCA().fit(lib.array(X))
    svd = assert_accurate(pca, X, lib=lib)
    assert_close(lib.host(pca.explained_variance_), svd.variances, rtol=slack(dtype))


@pytest.mark.parametrize("shape", [(60, 8), *TALL_AND_WIDE])
@pytest.mark.parametrize("exponent", [-24, -9, 18, 34])
def test_extreme_units(lib, dtype, shape, exponent):
    unit = 10.0 ** (exponent if dtype == np.float32 else 8 * exponent)
    X = (datasets.decaying(*shape) * unit).astype(dtype)
    pca = PCA(3, whiten=True)
    scores = pca.fit_transform(lib.array(X))
    assert_accurate(pca, X, lib=lib)
    assert_close(lib.host(scores).var(axis=0, ddof=1), 1, rtol=slack(dtype))
    assert np.isfinite(lib.host(pca.inverse_transform(scores))).all()


@pytest.mark.parametrize("shape", TALL_AND_WIDE)
def test_scaling_columns_of_wildly_different_units(lib, dtype, shape):
    limit = 1e25 if dtype == np.float32 else 1e250
    X = datasets.decaying(*shape) * np.logspace(-1, 1, shape[1], base=limit)
    X = X.astype(dtype)
    assert_accurate(PCA(3, scale=True).fit(lib.array(X)), X, lib=lib)


def test_a_few_tiny_cells_among_zeros(lib, dtype):
    X = np.zeros((150_001, 16), dtype)
    X[1:3] = np.array([[1], [-1]]) * (1e-24 if dtype == np.float32 else 1e-200)
    assert_accurate(PCA(1).fit(lib.array(X)), X, lib=lib)


@pytest.mark.main_path
def test_small_columns_beside_large_ones_are_not_null(lib, float64):
    X = (datasets.noise(60, 8) * np.geomspace(1e6, 1e-6, 8)).astype(np.float32)
    scores = lib.host(PCA(whiten=True).fit_transform(lib.array(X)))
    assert_close(np.cov(scores.T), np.eye(8), atol=1e-4)


@pytest.mark.parametrize("scale", [False, True])
def test_mostly_zero_columns(lib, scale):
    X = datasets.noise(2600, 256).astype(np.float32)
    X[:, np.random.default_rng(0).permutation(256)[:180]] = 0
    pca = PCA(scale=scale).fit(lib.array(X))
    assert_accurate(pca, X, lib=lib)
    assert np.count_nonzero(lib.host(pca.explained_variance_)) == 76


@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e9])
@pytest.mark.parametrize("scale", [False, True])
def test_a_column_of_totals_whitens_to_zero(lib, dtype, unit, scale):
    iris = (load_iris().data * unit).astype(dtype)
    X = np.column_stack([iris, iris.sum(axis=1)])
    pca = PCA(whiten=True, scale=scale).fit(lib.array(X))
    variances = lib.host(pca.transform(lib.array(X))).var(axis=0, ddof=1)
    assert_close(variances, [1, 1, 1, 1, 0], rtol=slack(dtype))
    X[:, 4] += 0.1 * unit
    assert not lib.host(pca.transform(lib.array(X)))[:, 4].any()


@pytest.mark.parametrize("shape", [*TALL_AND_WIDE, (400, 300)])
@pytest.mark.parametrize("mean", [0, 100])
@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_low_rank_leaves_exact_nulls(lib, dtype, shape, mean, solver):
    X = datasets.spread(*shape, [3, 0.02], mean=mean).astype(dtype)
    pca = PCA(4, svd_solver=solver).fit(lib.array(X))
    assert_route(pca, may_hand_over=True)  # k exceeds the rank
    assert_accurate(pca, X, lib=lib)
    assert list(lib.host(pca.explained_variance_) > 0) == [True, True, False, False]
    assert lib.host(pca.noise_variance_) == 0


@pytest.mark.parametrize("shape", [(500, 260), (3000, 600)])
@pytest.mark.parametrize("scale", [False, True])
def test_one_hot_columns_have_one_null(lib, dtype, shape, scale):
    n, d = shape
    categories = np.r_[np.arange(d), np.random.default_rng(0).integers(0, d, n - d)]
    pca = PCA(scale=scale).fit(lib.array(np.eye(d)[categories] + 1, dtype))
    assert np.count_nonzero(lib.host(pca.explained_variance_)) == d - 1


@pytest.mark.main_path
@pytest.mark.parametrize("scale", [False, True])
def test_a_column_that_is_constant_within_rounding(lib, dtype, scale):
    X = datasets.noise(60, 8).astype(dtype)
    large = dtype(1e9 if dtype == np.float32 else 1e18)
    X[:, 0] = np.where(X[:, 0] > 0, large, np.nextafter(large, dtype(np.inf)))
    pca = PCA(scale=scale).fit(lib.array(X))
    variances = lib.host(pca.explained_variance_)
    assert lib.host(pca.scale_)[0] == 1
    assert variances[-1] == 0
    assert_close(variances.sum(), SVD(X[:, 1:], scale=scale).variances.sum(), rtol=0.05)


@pytest.mark.parametrize("shape", [(50, 3000), (50, 51), (50, 50)])
def test_all_components_of_wide_data(lib, dtype, shape):
    X = datasets.noise(*shape).astype(dtype)
    pca = PCA().fit(lib.array(X))
    assert_accurate(pca, X, lib=lib)
    assert list(lib.host(pca.explained_variance_) > 0) == [True] * 49 + [False]


def test_many_nulls_in_little_room(lib, dtype):
    X = datasets.spread(50, 51, [1.0]).astype(dtype)
    assert_accurate(PCA().fit(lib.array(X)), X, lib=lib)


@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_a_flat_spectrum(lib, dtype, solver):
    X = datasets.noise(600, 200).astype(dtype)
    pca = PCA(5, svd_solver=solver).fit(lib.array(X))
    assert_route(pca, may_hand_over=True)
    svd = assert_accurate(pca, X, lib=lib)
    assert_close(lib.host(pca.components_), signed(svd.axes[:5]), atol=10 * slack(dtype))


@pytest.mark.parametrize("tied", [3, 40, 299])
def test_tied_variances(lib, dtype, tied):
    deviations = np.where(np.arange(299) < tied, 1.0, np.geomspace(0.7, 0.1, 299))
    X = datasets.exact(400, 300, deviations).astype(dtype)
    pca = PCA(4, svd_solver="krylov").fit(lib.array(X))
    assert_route(pca, may_hand_over=tied == 299)  # which is flat
    assert_accurate(pca, X, lib=lib)


@pytest.mark.parametrize("by_hand", [False, True])
def test_tied_loadings_get_one_sign(lib, dtype, by_hand):
    for seed in range(100):
        X = datasets.noise(200, 2, seed=seed).astype(dtype) * dtype(3)
        if by_hand:
            X = (X - X.mean(axis=0)) / X.std(axis=0)
        components = lib.host(PCA(scale=not by_hand).fit(lib.array(X)).components_)
        assert np.all(components[:, 0] > 0), seed


@pytest.mark.parametrize(
    ("shape", "solver"), [((60, 8), "auto"), *((shape, "krylov") for shape in TALL_AND_WIDE)]
)
@pytest.mark.parametrize("value", [0.0, 0.1])
@pytest.mark.parametrize("scale", [False, True])
def test_a_constant_matrix(lib, dtype, shape, solver, value, scale):
    X = np.full(shape, value, dtype)
    pca = PCA(3, whiten=True, scale=scale, svd_solver=solver)
    assert not lib.host(pca.fit_transform(lib.array(X))).any()
    assert_route(pca, may_hand_over=True)  # k exceeds the rank
    assert not lib.host(pca.explained_variance_ratio_).any()
    V = lib.host(pca.components_)
    assert_close(V @ V.T, np.eye(3), atol=1e-5)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_activations_keep_every_direction(lib, name):
    if not hasattr(lib.xp, name):
        pytest.skip(f"the library has no {name}")
    X = lib.array(datasets.spread(2000, 64, np.geomspace(30, 4, 64), mean=3000), "f4")
    with lib.current():
        half = lib.xp.astype(X, getattr(lib.xp, name))
        stored = lib.xp.astype(half, lib.xp.float32)
    pca = PCA().fit(half)
    assert_accurate(pca, lib.host(stored), lib=lib)
    assert lib.host(pca.explained_variance_).all()
    assert pca.transform(half).dtype == lib.xp.float32


@pytest.mark.parametrize(("width", "above"), [(600, 1.0002), (2000, 1.0005)])
def test_a_value_just_above_a_plateau_is_found(lib, width, above):
    sizes = np.r_[np.ones(width), above, np.geomspace(0.1, 0.01, 50)]
    X = np.r_[np.diag(sizes), -np.diag(sizes)].astype(np.float32)
    pca = PCA(1, svd_solver="krylov").fit(lib.array(X))
    assert_close(lib.host(pca.singular_values_), above * 2**0.5, rtol=5e-5)
    assert lib.host(pca.components_)[0, width] > 0.99


@pytest.mark.parametrize("streamed", [False, True])
def test_a_faint_column_that_the_sample_misses_is_scaled(lib, dtype, streamed):
    X = datasets.noise(40_000, 3).astype(dtype)
    X[:, 1] = 0
    X[1:3, 1] = np.array([1, -1]) * (1e-25 if dtype == np.float32 else 1e-200)
    pca = PCA(scale=True)
    (pca.partial_fit if streamed else pca.fit)(lib.array(X))
    assert_accurate(pca, X, lib=lib)
    assert_close(lib.host(pca.explained_variance_), 1, atol=0.05)


@pytest.mark.parametrize(
    "weights",
    [np.r_[1, np.full(39_999, 1e-12)], np.r_[0.5, 1e-6], np.r_[1 + 2**-20, 1e-6, 2e-6]],
    ids=["one of many", "two", "just over one"],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_one_row_with_nearly_all_the_weight(lib, dtype, weights, streamed):
    X, pca = datasets.noise(len(weights), 3).astype(dtype), PCA(1)
    weights = weights.astype(dtype)
    for rows in np.split(np.arange(len(X)), [1] if streamed else []):
        fit = pca.partial_fit if streamed else pca.fit
        fit(lib.array(X[rows]), sample_weight=weights[rows])

    exact = [Fraction(float(weight)) for weight in weights]
    total = sum(exact)
    divisor = total - min(1, sum(weight**2 for weight in exact) / total)
    centred = X - np.average(X.astype(float), axis=0, weights=weights.astype(float))
    largest = np.linalg.norm(centred * np.sqrt(weights.astype(float))[:, None], 2)
    found = np.sqrt(lib.host(pca.explained_variance_).astype(float))
    relative, _ = bounds_for(dtype, lib.has_float64).deviation
    assert_close(found, largest / float(divisor) ** 0.5, rtol=relative)


@pytest.mark.parametrize("share_flipped", [0.01, 0.004])
def test_repeated_values_that_a_sample_of_rows_does_not_show(lib, share_flipped):
    rng = np.random.default_rng(0)
    bits = (rng.random((50_000, 1)) < 0.3) ^ (rng.random((50_000, 60)) < share_flipped)
    X = bits * 0.137
    sampled = X[:: int(len(X) ** 0.5) // 2]
    sampled += 1e-2 * rng.normal(size=sampled.shape)
    X = X.astype(np.float32)
    assert_accurate(PCA().fit(lib.array(X)), X, lib=lib)


def steep(power, n=6000, d=128):
    return datasets.spread(n, d, np.arange(1, d + 1) ** (-power / 2), mean=5)


@pytest.mark.parametrize("power", [2, 3, 5])
@pytest.mark.parametrize("k", [None, 20, 0.999])
def test_steep_spectra_in_float32(lib, power, k):
    X = steep(power).astype(np.float32)
    assert_accurate(PCA(k).fit(lib.array(X)), X, lib=lib)


@pytest.mark.parametrize(
    "kind", ["three rows", "few distinct rows", "dead columns", "weighted", "scaled"]
)
def test_steep_data_that_a_sample_of_rows_misjudges(lib, kind):
    X, rng = steep(3), np.random.default_rng(0)
    if kind == "three rows":
        X[1:4] += 300 * datasets.noise(3, 1) * datasets.noise(128, seed=3)
    elif kind == "few distinct rows":
        X = X[rng.integers(0, 150, len(X)) * (rng.random(len(X)) < 0.2)]
    elif kind == "dead columns":
        X[:, :20], X[1:3, :10] = 0.1, [[1], [-1]]
    weights = rng.integers(0, 4, len(X)) if kind == "weighted" else None
    X = (X * np.geomspace(1, 1e6 if kind == "scaled" else 1, 128)).astype(np.float32)
    pca = PCA(100, scale=kind == "scaled").fit(lib.array(X), sample_weight=weights)
    assert_accurate(pca, X, weights, lib=lib)


@pytest.mark.parametrize("kind", ["uint8", "int8", "bool"])
def test_many_bytes_meet_the_float64_bound(lib, float64, kind):
    X = np.clip(128 + 300 * (steep(2, 5000, 40) - 5), 0, 255).round()
    X[:, 0], X[:, 1], X[7, 1] = (0, 255, 254)  # the largest products, and the least spread
    X = {"uint8": X, "int8": X - 128, "bool": X > 128}[kind]
    assert_accurate(PCA().fit(lib.array(X, kind)), X.astype(float), lib=lib)


@pytest.mark.arithmetic
@pytest.mark.parametrize("scale", [False, True])
def test_wide_rows_about_a_mean_that_is_left_in(lib, scale):
    X = (datasets.noise(100, 1500) + 3).astype(np.float32)
    assert_accurate(PCA(5, center=False, scale=scale).fit(lib.array(X)), X, lib=lib)
