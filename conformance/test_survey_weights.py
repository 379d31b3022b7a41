"""Conclusions count (Σw)² / Σw² rows, and so do not depend on the unit of the weights."""

import numpy as np
import pytest

from anypca import PCA, analysis

from . import datasets
from .oracle import assert_close

UNITS = [1e-3, 1, 1000]


def survey_weights(n, seed=0, spread=1.0):
    return np.exp(spread * datasets.noise(n, seed=seed + 100) - spread**2 / 2)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("rule", ["parallel", "mle", "gavish-donoho"])
def test_the_unit_does_not_choose_k(lib, rule, how):
    X, weights = lib.array(datasets.planted(300, 30, 2, 1.0), np.float32), survey_weights(300)
    models = (PCA(rule, scale=rule == "parallel") for _ in UNITS)
    fits = (getattr(x, how)(X, None, weights * unit) for x, unit in zip(models, UNITS, strict=True))
    assert [pca.n_components_ for pca in fits] == [2, 2, 2]


@pytest.mark.parametrize("shape", [(300, 30), (60, 100)])
@pytest.mark.parametrize("rule", ["parallel", "gavish-donoho"])
def test_the_noise_of_heavy_rows_is_no_component(lib, rule, shape):
    counts = [
        PCA(rule).fit(lib.array(X, "f4"), None, 1000 * survey_weights(len(X), seed)).n_components_
        for seed, X in enumerate(datasets.noise(20, *shape))
    ]
    assert np.count_nonzero(counts) <= 3


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("k", [2, 8])
def test_the_unit_moves_no_flag_or_pvalue(lib, dtype, k, scale):
    X, new = (lib.array(x, dtype) for x in np.split(datasets.planted(2060, 8, 2, 1.0), [60]))
    fits = [PCA(k, scale=scale).fit(X, None, survey_weights(60) * unit) for unit in UNITS]
    first, *others = (analysis.Monitoring(*map(lib.host, analysis.monitor(x, new))) for x in fits)
    for found in others:
        assert np.array_equal(found.flagged, first.flagged)
        assert np.array_equal(
            found.flagged, (found.t2 > found.t2_limit) | (found.q > found.q_limit)
        )
        assert_close(found.t2_pvalue, first.t2_pvalue, rtol=1e-3)
        assert_close(found.q_pvalue, first.q_pvalue, rtol=1e-3)


@pytest.mark.parametrize(("n", "d", "k"), [(300, 30, 2), (100, 10, 10), (100, 200, 2)])
def test_outliers_keeps_its_level(lib, n, d, k):
    shares = []
    for seed in range(30):
        X, new = np.split(datasets.planted(n + 2000, d, 2, 1.0, seed).astype(np.float32), [n])
        pca = PCA(k).fit(lib.array(X), sample_weight=1000 * survey_weights(n, seed))
        shares.append(lib.host(pca.outliers(lib.array(new))).mean())
    assert 0.003 < np.mean(shares) < 0.02


def test_outlier_tests_refuse_more_components_than_effective_rows(lib):
    X = lib.array(datasets.noise(100, 20), np.float32)
    pca = PCA(10).fit(X, sample_weight=np.where(np.arange(100) < 5, 1e4, 1.0))
    with pytest.raises(ValueError, match=r"5\.0\d+ rows.*fewer components"):
        pca.outliers(X)
