"""refit, whitening with a ridge or back to the features, and affine."""

import io

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, signed, slack

DATA = datasets.decaying(60, 8, mean=0.5) * np.arange(1, 9)


@pytest.mark.main_path
@pytest.mark.parametrize(
    "parameters",
    [{"n_components": k} for k in (1, 6, None, 0.3, 0.99)]
    + [{"scale": True}, {"center": False, "n_components": 4}],
    ids=str,
)
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_refit_is_the_fit_with_those_parameters(lib, dtype, parameters, how):
    X = DATA.astype(dtype)
    first = getattr(PCA(2), how)(lib.array(X))
    with lib.current():
        first.components_ *= -1
    pca = first.refit(**parameters)
    assert pca.get_params() == PCA(**{"n_components": 2} | parameters).get_params()
    assert_accurate(pca, X, lib=lib)
    assert_accurate(pca.partial_fit(lib.array(X)), np.r_[X, X], lib=lib)
    assert (first.n_components_, first.n_samples_) == (2, 60)


def test_refit_with_other_feature_weights(lib, dtype):
    X, weights = lib.array(DATA, dtype), np.arange(8.0)
    pca = PCA(3).partial_fit(X).refit(feature_weight=weights)
    expected = SVD(DATA * np.sqrt(weights)).variances[:3]
    assert_close(lib.host(pca.explained_variance_), expected, rtol=10 * slack(dtype))
    with pytest.raises(ValueError, match=r"lacks the moments of x0"):
        pca.refit(feature_weight=None)


def test_refit_from_the_kept_components_alone(lib, dtype):
    X = datasets.decaying(8, 60).astype(dtype)
    wide = PCA(5).fit(lib.array(X))
    for k in (3, 0.5):
        pca = wide.refit(n_components=k, whiten=True)
        assert_accurate(pca, X, lib=lib)
        scores = lib.host(pca.transform(lib.array(X)))
        assert_close(scores.var(axis=0, ddof=1), 1, rtol=slack(dtype))
    for parameters, message in [
        ({"n_components": 6}, "lacks the moments that more components.*its 5"),
        ({"scale": True}, "lacks the moments that another centring or scaling"),
        ({"n_components": 9}, "between 0 and"),
        ({"whiten": "pca"}, "whiten must be"),
        ({"batched": True}, "parameter of refit must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            wide.refit(**parameters)


def test_refit_gives_no_component_that_float32_products_lost(lib, float64):
    X = datasets.spread(8000, 40, np.r_[np.ones(30), np.full(10, 1e-3)]).astype("f4")
    pca = PCA(2).fit(lib.array(X))
    assert_accurate(pca.refit(n_components=20), X, lib=lib)
    try:
        whole = pca.refit(n_components=None)
    except ValueError as error:
        assert "lacks the digits" in str(error)  # noqa: PT017
    else:  # A GPU may have taken more precise products than it needed.
        assert lib.module is not np
        assert_accurate(whole, X, lib=lib)


@pytest.mark.parametrize("whiten", [True, "zca"])
@pytest.mark.parametrize("ridge", [0, 0.01])
@pytest.mark.parametrize("k", [3, 8])
def test_whitening(lib, dtype, whiten, ridge, k):
    svd, X = SVD(DATA), lib.array(DATA.reshape(60, 2, 4), dtype)
    V, close = signed(svd.axes[:k]), {"atol": 20 * slack(dtype)}
    scores = svd.standardised @ V.T
    expected = scores / np.sqrt(svd.variances[:k] + ridge * svd.variances[0])
    expected = (expected @ V).reshape(60, 2, 4) if whiten == "zca" else expected

    pca = PCA(k, whiten=whiten, whiten_ridge=ridge, sample_axes=0)
    found = pca.fit_transform(X)
    assert_close(lib.host(found), expected, **close)
    rebuilt = (scores @ V + svd.mean).reshape(60, 2, 4)
    assert_close(lib.host(pca.inverse_transform(found)), rebuilt, **close)
    t2 = np.sum(scores**2 / svd.variances[:k], axis=1)
    assert_close(lib.host(pca.hotelling_t2(X)), t2, **close)
    weight, bias = map(lib.host, pca.affine())
    assert_close(DATA @ weight.T + bias, expected.reshape(60, -1), **close)


@pytest.mark.parametrize("whiten", [True, "zca"])
def test_affine_is_finite_on_null_components(lib, dtype, whiten):
    X = datasets.spread(60, 8, [2, 1]).astype(dtype)
    pca = PCA(4, whiten=whiten, scale=True).fit(lib.array(X))
    weight, bias = map(lib.host, pca.affine())
    scores = X @ weight.T + bias
    assert_close(np.linalg.eigvalsh(np.cov(scores.T))[-3:], [0, 1, 1], atol=slack(dtype))


def test_a_stream_goes_through_a_file_object(lib, dtype):
    X, options = DATA.astype(dtype), {"whiten": "zca", "whiten_ridge": 0.1}
    pca = PCA(3, sample_axes=(0, 1), **options)
    pca.partial_fit(lib.array(X[:20].reshape(4, 5, 8))).save(file := io.BytesIO())
    loaded = PCA.load(io.BytesIO(file.getvalue())).to(lib.module, device=lib.device)
    assert loaded.get_params() == pca.get_params()
    assert_accurate(loaded.partial_fit(lib.array(X[20:].reshape(8, 5, 8))), X, lib=lib)
