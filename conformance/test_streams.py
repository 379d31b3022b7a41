"""partial_fit, fit_batches, merge and truncate."""

import pickle
from functools import reduce
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anypca import PCA, NotFittedError

from . import datasets
from .oracle import (
    SVD,
    assert_accurate,
    assert_close,
    assert_one_read_accurate,
    assert_route,
    slack,
)

DATA = datasets.decaying(60, 8)


def streamed(lib, X, cuts, weights=None, **parameters):
    pca = PCA(**parameters)
    for rows in np.split(np.arange(len(X)), cuts):
        batch_weights = None if weights is None else weights[rows]
        pca.partial_fit(lib.array(X[rows]), sample_weight=batch_weights)
    return pca


@given(
    cuts=st.lists(st.sampled_from([0, 1, 20, 21, 40, 60])).map(sorted),
    scale=st.booleans(),
    center=st.booleans(),
    weighted=st.booleans(),
)
def test_any_split_gives_the_in_memory_fit(lib, dtype, cuts, scale, center, weighted):
    X = (DATA - 4.8).astype(dtype)
    weights = np.arange(60) % 5 / 4 if weighted else None
    pca = streamed(lib, X, cuts, weights, scale=scale, center=center)
    assert_one_read_accurate(pca, X, weights, lib=lib)


def test_single_rows_with_a_large_drifting_mean(lib, dtype):
    offset = 1e4 if dtype == np.float32 else 1.7e9
    X = (DATA + offset + np.linspace(0, 1, 60)[:, None]).astype(dtype)
    assert_one_read_accurate(streamed(lib, X, range(1, 60)), X, lib=lib)


def test_a_graded_stream_is_null_below_its_floor(lib, float64):
    X = datasets.spread(60, 8, np.geomspace(1, 1e-7, 8) * [1, 1, 1, 1, 1, 1, 2, 0.1])
    pca = streamed(lib, X, [20, 40])
    assert_one_read_accurate(pca, X, lib=lib)
    assert list(lib.host(pca.explained_variance_) > 0) == [True] * 7 + [False]


def test_a_column_of_totals_is_null_in_a_stream(lib, dtype):
    X = DATA.astype(dtype)
    X[:, -1] = X[:, :-1].sum(axis=1)
    variances = lib.host(streamed(lib, X, [20, 40]).explained_variance_)
    assert list(variances > 0) == [True] * 7 + [False]


@pytest.mark.parametrize("exponent", [-24, 18])
def test_a_stream_in_extreme_units(lib, dtype, exponent):
    X = DATA * 10.0 ** (exponent if dtype == np.float32 else 10 * exponent)
    X[:21, 0] = 0
    X = X.astype(dtype)
    assert_accurate(streamed(lib, X, [1, 21, 40], n_components=3), X, lib=lib)


@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_a_wide_stream(lib, dtype, solver):
    X = datasets.decaying(200, 300).astype(dtype)
    pca = streamed(lib, X, [100], n_components=4, svd_solver=solver)
    assert_route(pca)
    assert_one_read_accurate(pca, X, lib=lib)


@pytest.mark.main_path
@pytest.mark.parametrize("pack", [lambda x: x, lambda x: (x, None), lambda x: [x]])
def test_fit_batches_continues_the_stream(lib, dtype, pack):
    X = DATA.astype(dtype)
    pca = PCA(0.9).partial_fit(lib.array(X[:20]))
    assert pca.n_components_ > 0
    pca.fit_batches(pack(lib.array(X[i : i + 20])) for i in (20, 40))
    assert_one_read_accurate(pca, X, lib=lib)
    assert pca.fit(lib.array(X[:20])).n_samples_ == 20


def test_merge_in_any_order_after_pickling(lib, dtype):
    X = (DATA + np.arange(60)[:, None] // 20).astype(dtype)
    parts = [PCA(3, scale=True).partial_fit(lib.array(x)) for x in np.split(X, [1, 21])]
    with lib.current():
        parts = pickle.loads(pickle.dumps(parts))
    for order in permutations(parts):
        assert_one_read_accurate(reduce(PCA.merge, order), X, lib=lib)
        assert sorted(part.n_samples_ for part in order) == [1, 20, 39]


def test_merge_with_a_model_that_saw_no_rows(lib):
    pca = PCA(3).fit(lib.array(DATA, np.float32))
    assert PCA(3).merge(pca).n_samples_ == pca.merge(PCA(3)).n_samples_ == 60


def test_merge_needs_equal_parameters_and_widths(lib):
    X = lib.array(DATA, np.float32)
    with pytest.raises(ValueError, match="scale=False and True"):
        PCA(3).fit(X).merge(PCA(3, scale=True).fit(X))
    with pytest.raises(ValueError, match=r"4 features.*expecting 8"):
        PCA(3).fit(X).merge(PCA(3).fit(X[:, :4]))


def test_a_stream_goes_on_from_a_narrow_fit(lib, dtype):
    X = datasets.decaying(3000, 100).astype(dtype)
    pca = PCA(3).fit(lib.array(X[:1500])).partial_fit(lib.array(X[1500:]))
    assert_accurate(pca, X, lib=lib)


def test_merging_float32_fits_that_lie_far_apart(lib, float64):
    near = datasets.noise(1500, 100).astype(np.float32)
    far = near + np.float32(1000)
    pca = PCA().fit(lib.array(near)).merge(PCA().fit(lib.array(far)))
    assert_accurate(pca, np.vstack([near, far]), lib=lib)
    assert lib.host(pca.explained_variance_).all()


@pytest.mark.parametrize("shape", [(8, 60), (400, 300), None])
def test_a_model_without_moments_refuses_to_forget(lib, shape):
    X = lib.array(datasets.decaying(*shape) if shape else DATA, np.float32)
    pca = PCA(4).fit(X) if shape else PCA(4).fit(X).truncate()
    for go_on in (lambda: pca.partial_fit(X), lambda: pca.merge(pca)):
        with pytest.raises(ValueError, match="fit_batches"):
            go_on()
    assert pca.n_samples_ == X.shape[0]


def test_too_few_rows_says_how_many_are_needed(lib):
    pca = PCA(3).partial_fit(lib.array(DATA[:1], np.float32))
    with pytest.raises(NotFittedError, match=r"1 row.*at least 3"):
        pca.components_  # noqa: B018
    assert pca.partial_fit(lib.array(DATA[1:21], np.float32)).n_components_ == 3


def test_a_changed_parameter_takes_effect_with_the_next_batch_or_raises(lib):
    X = DATA.astype(np.float32)
    pca = PCA(3).partial_fit(lib.array(X[:30])).set_params(n_components=1, scale=True)
    assert pca.n_components_ == 3
    assert_one_read_accurate(pca.partial_fit(lib.array(X[30:])), X, lib=lib)
    with pytest.raises(ValueError, match="half_life=None and 5"):
        pca.set_params(half_life=5).partial_fit(lib.array(X))


def test_a_bad_batch_keeps_the_rows_before_it(lib, dtype):
    X = DATA.astype(dtype)
    pca = PCA(3)
    with pytest.raises(ValueError, match="NaN"):
        pca.fit_batches(lib.array(x) for x in (X[:20], X[20:40] * np.nan, X[40:]))
    with pytest.raises(ValueError, match="7 features"):
        pca.partial_fit(lib.array(X[:, :7]))
    assert_one_read_accurate(pca, X[:20], lib=lib)


def test_an_empty_batch_changes_nothing(lib):
    assert not hasattr(PCA().fit_batches([[], ([], [])]), "n_features_in_")
    empty = lib.array(DATA[:0], np.float32)
    assert not hasattr(PCA().partial_fit(empty), "n_features_in_")
    pca = PCA(3).fit(lib.array(DATA, np.float32))
    pca.components_ = lib.array(flipped := -lib.host(pca.components_))
    assert np.array_equal(lib.host(pca.partial_fit(empty).components_), flipped)
    assert pca.n_samples_ == len(DATA)


@pytest.mark.main_path
@pytest.mark.parametrize("k", [0, 3, None])
def test_truncate_equals_a_smaller_fit(lib, dtype, k):
    X = lib.array(DATA, dtype)
    larger = PCA(6, whiten=True).partial_fit(X)
    cut, direct = larger.truncate(k), PCA(6 if k is None else k, whiten=True).fit(X)
    assert_accurate(cut, DATA.astype(dtype), lib=lib)
    assert (cut.n_components, larger.n_components_) == (direct.n_components_, 6)
    assert_close(cut.score(X), direct.score(X), rtol=slack(dtype))
    with pytest.raises(ValueError, match="n_components_=6"):
        larger.truncate(7)


@pytest.mark.main_path
def test_a_stream_saved_half_way_goes_on(lib, dtype, tmp_path):
    X = DATA.astype(dtype)
    PCA(3, scale=True).partial_fit(lib.array(X[:1])).save(tmp_path / "half.npz")
    pca = PCA.load(tmp_path / "half.npz").to(lib.module, device=lib.device)
    pca.fit_batches(lib.array(x) for x in (X[1:21], X[21:]))
    assert_one_read_accurate(pca, X, lib=lib)


@pytest.mark.parametrize("how", ["batches", "rows", "merged fits", "saved"])
@pytest.mark.parametrize("scale", [False, True])
def test_float32_streams_keep_the_smallest_components(lib, how, scale, tmp_path):
    X = datasets.spread(400, 8, np.geomspace(1, 1e-5, 8), mean=0.1).astype(np.float32)
    if how == "merged fits":
        fits = (PCA(scale=scale).fit(lib.array(x)) for x in np.split(X, 2))
        pca = reduce(PCA.merge, fits)
    elif how == "saved":
        PCA(scale=scale).fit(lib.array(X[:200])).save(tmp_path / "half.npz")
        pca = PCA.load(tmp_path / "half.npz").to(lib.module, device=lib.device)
        pca.partial_fit(lib.array(X[200:]))
    else:
        pca = streamed(lib, X, 400 if how == "rows" else 4, scale=scale)
    assert_accurate(pca, X, lib=lib)
    assert lib.host(pca.explained_variance_).all()


def test_a_column_of_totals_is_null_after_merging_fits(lib, dtype):
    X = datasets.spread(400, 8, np.geomspace(1, 1e-3, 8)).astype(dtype)
    X[:, -1] = X[:, :-1].sum(axis=1)
    pca = reduce(PCA.merge, (PCA().fit(lib.array(x)) for x in np.split(X, 2)))
    assert list(lib.host(pca.explained_variance_) > 0) == [True] * 7 + [False]


def test_a_list_of_tables_of_unequal_length_is_no_pair_of_inputs_and_labels(lib):
    X = lib.array(datasets.decaying(60, 8), np.float32)
    with pytest.raises(ValueError, match="10 and 50 rows"):
        PCA(2).fit_batches([[X[:10, :], X[10:, :]]])
    assert PCA(2).fit_batches([[X, X]]).n_samples_ == 60


def test_a_merge_takes_the_first_models_count_and_whitening(lib):
    data = datasets.decaying(120, 8).astype(np.float32)
    a, b = lib.array(data[:60]), lib.array(data[60:])
    for first, rows in [(PCA(3, whiten=True).fit(a), data), (PCA(3, whiten=True), data[60:])]:
        merged = first.merge(PCA(1).fit(b))
        scores = lib.host(merged.transform(lib.array(rows)))
        assert_close(np.cov(scores.T), np.eye(3), atol=1e-4)


@pytest.mark.parametrize("others", [lambda X: [X, X], lambda X: [X[:, 0], X[:, 1]]])
def test_a_batch_of_three_items_is_never_used_in_part(lib, others):
    X, pca = lib.array(datasets.decaying(60, 8), np.float32), PCA(2)
    with pytest.raises(ValueError, match=r'3 items.*batch\[0\].*"sample_weight"'):
        pca.fit_batches([(X,), (X, *others(X))])
    assert pca.n_samples_ == 60


@pytest.mark.parametrize("half_life", [None, 50])
def test_one_float32_row_does_not_coarsen_a_float64_stream(lib, float64, half_life):
    X = 1e6 + 0.04 * datasets.noise(10_001, 3)
    X[0] = X[0].astype(np.float32)
    pca = PCA(half_life=half_life).partial_fit(lib.array(X[:1], np.float32))
    pca.partial_fit(lib.array(X[1:]))
    weights = None if half_life is None else 0.5 ** (np.arange(10_001)[::-1] / half_life)
    assert_close(lib.host(pca.explained_variance_), SVD(X, weights).variances, rtol=1e-7)


def test_a_few_loud_float32_rows_keep_their_own_rounding(lib, float64):
    parts = datasets.noise(10_010, 3) * np.where(np.arange(10_010) < 10, 1e4, 1)[:, None]
    X = np.c_[parts, parts.sum(axis=1)]
    pca = PCA().partial_fit(lib.array(X[:10], np.float32)).partial_fit(lib.array(X[10:]))
    assert lib.host(pca.explained_variance_)[-1] == 0


@pytest.mark.parametrize("change", [{"n_components": 4}, {"scale": True}, {"center": False}])
@pytest.mark.parametrize("other_rows", [0, 30])
def test_a_merge_follows_parameters_that_were_set_since(lib, change, other_rows):
    rows = datasets.decaying(60, 8).astype(np.float32)
    own, others = (lib.array(x) for x in np.split(rows, [60 - other_rows]))
    first = PCA(2).fit(own).set_params(**change)
    second = PCA(2).partial_fit(others).set_params(**change)
    assert_accurate(first.merge(second), rows, lib=lib)
