"""A stream's float32 products: when they are taken, and that their check is sound."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy.linalg import eigvalsh

from anypca import PCA
from anypca._model import batch, buffer
from anypca._platform.linalg import is_positive_definite
from anypca._solve import methods
from conformance import datasets
from conformance.oracle import assert_accurate, assert_one_read_accurate, bounds_for
from conformance.stand_in import StandIn

from .counting import counting_source

SEEDS = 25


@pytest.fixture(autouse=True)
def no_buffer(monkeypatch):
    """Each batch is then checked by itself."""
    monkeypatch.setattr(buffer, "capacity", lambda width: 1)


def floats_of_each_batch(pca, X, count):
    sources = [counting_source(rows) for rows in np.split(X, count)]
    pca.fit_batches(sources)
    return [[str(dtype) for dtype in source.floats] for source in sources]


@pytest.mark.slow
def test_activations_take_float32_products_once_the_stream_is_long():
    X, pca = datasets.like_activations(16_384, 512), PCA()
    assert floats_of_each_batch(pca, X, 4) == [["float64"], *[["float32"]] * 3]
    assert_accurate(pca, X)
    assert np.count_nonzero(pca.explained_variance_ == 0) == 1
    twin = pickle.loads(pickle.dumps(pca)).to(torch).partial_fit(torch.asarray(X))
    assert_accurate(twin.to(np), np.r_[X, X])


@pytest.mark.parametrize(("kind", "passes"), [("decaying", 1), ("like_activations", 2)])
def test_a_long_first_batch_tries_the_directions_of_a_sample(kind, passes):
    X, pca = getattr(datasets, kind)(20_000, 500).astype(np.float32), PCA()
    first, second = floats_of_each_batch(pca, X, 2)
    assert 1 <= len(first) <= passes
    assert second == ["float32"]
    assert_accurate(pca, X)


def test_float64_rows_keep_their_own_bound():
    X, pca = datasets.decaying(32_768, 100), PCA()
    assert floats_of_each_batch(pca, X, 2) == [["float64"]] * 2
    assert_one_read_accurate(pca, X)


@pytest.mark.slow
def test_rows_that_always_fail_the_check_waste_few_passes():
    """Each batch has a dependence of its own, which the whole does not."""
    X = datasets.noise(32, 4096, 192).astype(np.float32)
    for index, rows in enumerate(X):
        rows[:, index] = rows[:, -1]
    X, pca = X.reshape(-1, 192), PCA()
    floats = floats_of_each_batch(pca, X, 32)
    assert all(each[-1] == "float64" for each in floats)
    assert 0 < sum("float32" in each for each in floats) <= 2 * math.log2(32)
    assert_accurate(pca, X)


def awkward_rows(rng, n, d):
    kind = rng.integers(5)
    if kind == 0:
        X = datasets.like_activations(n, d, seed=int(rng.integers(99))).astype(float)
    elif kind == 1:  # few values, and columns that nearly agree
        X = 1.0 * (rng.random((n, d)) < rng.uniform(0.1, 0.9))
        X[:, 1 : d // 3] = abs(X[:, :1] - (rng.random((n, d // 3 - 1)) < 0.05))
    elif kind == 2:  # one-hot groups, each of which leaves a null
        X = np.hstack([np.eye(8)[rng.integers(8, size=n)] for _ in range(d // 8)])
    elif kind == 3:
        X = datasets.spread(n, d, np.arange(1, d + 1) ** -rng.uniform(0, 2))
    else:  # two totals of correlated columns that balance
        X = rng.normal(size=(n, 1)) + rng.uniform(0.1, 1) * rng.normal(size=(n, d))
        X[:, -1] = X[:, : d // 2].sum(axis=1) - X[:, d // 2 : -1].sum(axis=1)
    if rng.random() < 0.3:  # sorted within each batch
        X = np.vstack([x[np.argsort(x[:, 0])] for x in np.split(X, 2)])
    if rng.random() < 0.2:
        X[rng.integers(n, size=2)] *= 10 ** rng.uniform(1, 3)
    return ((X + rng.choice([0, 3])) * 10 ** rng.uniform(-3, 3, d)).astype(np.float32)


def share_of_the_bounds(scatter, rows, place):
    """The worst error in any direction and under any scaling, and the largest null."""
    exact = np.cov(rows.T, bias=True)
    sizes = np.sqrt(np.outer(*[np.diag(exact)] * 2))
    found, exact, one = np.asarray(scatter) / sizes, exact / sizes, np.eye(len(exact))
    a, b = bounds_for(np.float32, place != "mps").deviation
    # The promise allows 2 a λ + 2 b σ + b², and 2 σ is the least of λ / t + t.
    promises = ((2 * a + b / t) * exact + (b * t + b * b) * one for t in 0.1 ** np.arange(7))
    worst = max(abs(eigvalsh(found - exact, promise)).max() for promise in promises)
    # A variance is null up to the storage rounding of (4 ε)², or the floor of moments.
    before, after = eigvalsh(exact), eigvalsh(found)
    added = (after - before)[before < (4 * 2.0**-23) ** 2]
    return worst, abs(added).max(initial=0) / (4 * 2.0**-23) ** 2


@pytest.mark.parametrize("place", ["numpy", "torch", "mps"])
def test_what_passes_the_check_is_accurate_in_every_direction(monkeypatch, place):
    passed, check = [], batch.checked_moments

    def compared(source, request, directions):
        if moments := check(source, request, directions):
            rows = source.storage
            rows = rows.cpu() if torch.is_tensor(rows) else rows
            passed.append(share_of_the_bounds(moments.scatter, np.asarray(rows), place))
        return moments

    monkeypatch.setattr(methods, "float32_saving", lambda _: math.inf)
    monkeypatch.setattr(batch, "checked_moments", compared)
    with StandIn("mps"):
        for seed in range(SEEDS):
            rng = np.random.default_rng(seed)
            X = awkward_rows(rng, 6000, int(rng.choice([16, 48, 144])))
            if place != "numpy":
                X = torch.asarray(X, device="cpu" if place == "torch" else place)
            PCA().partial_fit(X[:3000]).n_samples_  # noqa: B018
            PCA().partial_fit(X).n_samples_  # noqa: B018
    assert len(passed) > SEEDS
    assert np.max(passed) < 1


@pytest.mark.parametrize("put", [np.array, torch.tensor])
@pytest.mark.parametrize("order", [1, 48, 49, 200])
@pytest.mark.parametrize("least", [1e-10, -1e-10, np.nan])
def test_positive_definiteness_in_any_units(put, order, least):
    axes, units = datasets.rotation(order, order), np.geomspace(1e-9, 1e9, order)
    matrix = axes * np.r_[least, np.ones(order - 1)] @ axes.T * np.outer(units, units)
    assert is_positive_definite(put(matrix)) == (least > 0)
