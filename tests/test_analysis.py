"""anypca.analysis on labelled, lazy and large input."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy import sparse

from anypca import PCA, analysis
from anypca.analysis._criteria import correlations_after
from conformance import datasets
from conformance.oracle import SVD, assert_close

from .counting import allocating_less_than
from .test_xarray import FIELD, SERIES, model

DATA = datasets.planted(80, 5, 2, 0.5)
FRAME = pd.DataFrame(DATA, pd.date_range("2020", periods=80), list("abcde"))
PLAIN = PCA(2).fit(DATA)


def test_tables_keep_a_frames_labels():
    pca, components = PCA(2).fit(FRAME), ["pca0", "pca1"]
    extra = FRAME[["a"]].abs().assign(trend=np.arange(80))
    rotated = analysis.rotate(pca)
    for table, index, columns in [
        (analysis.blame(pca, FRAME).q, FRAME.index, FRAME.columns),
        (analysis.blame(PLAIN, FRAME).t2, FRAME.index, FRAME.columns),
        (analysis.blame(pca, DATA).t2, range(80), FRAME.columns),
        (analysis.cos2(pca, FRAME), FRAME.index, components),
        (analysis.feature_contributions(pca), FRAME.columns, components),
        (analysis.correlations(pca, FRAME, extra), extra.columns, components),
        (analysis.correlations(pca, FRAME, extra.trend), ["trend"], components),
        (analysis.bootstrap(pca, FRAME, 20).loadings.low, FRAME.columns, components),
        (rotated.loadings, FRAME.columns, ["rotated0", "rotated1"]),
        (rotated.transform(FRAME), FRAME.index, ["rotated0", "rotated1"]),
    ]:
        assert (list(table.index), list(table.columns)) == (list(index), list(columns))
    report = pd.DataFrame(analysis.monitor(pca, FRAME)._asdict())
    assert report.index.equals(FRAME.index)
    assert_close(report.q.to_numpy(), analysis.monitor(PLAIN, DATA).q, rtol=1e-9)
    with pytest.raises(ValueError, match="another index"):
        analysis.correlations(pca, FRAME, extra[::-1])
    with pytest.raises(ValueError, match="another order"):
        analysis.angles(pca, PCA(2).fit(FRAME[list("edcba")]))


def test_polars_tables():
    frame = pl.DataFrame(DATA, schema=list("abcde"))
    pca = PCA(2).fit(frame)
    assert analysis.feature_contributions(pca)["feature"].to_list() == list("abcde")
    assert analysis.blame(pca, frame).q.columns == list("abcde")
    assert analysis.monitor(pca, frame).flagged.dtype == pl.Boolean
    assert analysis.correlations(pca, frame, frame["c"])["variable"].to_list() == ["c"]


@pytest.mark.parametrize("X", [DATA, FRAME, pl.DataFrame(DATA)])
def test_a_summary_as_a_frame(X):
    table, variances = PCA(2).fit(X).summary().to_frame(), SVD(DATA).variances
    assert type(table) is (pd.DataFrame if X is DATA else type(X))
    assert_close(table["standard_deviation"].to_numpy() ** 2, variances[:2], rtol=1e-9)
    shares = np.cumsum(variances)[:2] / variances.sum()
    assert_close(table["cumulative_share"].to_numpy(), shares, rtol=1e-9)


def test_fields_keep_their_coordinates():
    pca = model(FIELD).fit(FIELD)
    assert analysis.monitor(pca, FIELD).q_pvalue.time.equals(FIELD.time)
    assert analysis.blame(pca, FIELD).q.isnull().equals(FIELD.isnull())
    shares = analysis.feature_contributions(pca)
    assert_close(shares.sum(["lat", "lon"]).values, 1, rtol=1e-9)
    for table in (analysis.rotate(pca).loadings, analysis.bootstrap(pca, FIELD, 9).loadings.low):
        assert table.dims == ("lat", "lon", "component")
    maps = analysis.correlations(pca, FIELD, FIELD.transpose("lon", "lat", "time"))
    expected = np.corrcoef(FIELD.values[:, 0, 3], SERIES.T)[0, 1:]
    assert_close(maps.isel(lat=0, lon=3).values, expected, atol=1e-9)


def test_lazy_input_gives_lazy_tables():
    lazy = da.from_array(DATA, 30)
    for call in (
        lambda X: analysis.monitor(PLAIN, X, fitted=None if X is lazy else False).t2_pvalue,
        lambda X: analysis.monitor(PLAIN, X, fitted=True).q_pvalue,
        lambda X: analysis.blame(PLAIN, X).q,
        lambda X: analysis.cos2(PLAIN, X),
    ):
        assert_close(call(lazy).compute(), call(DATA), rtol=1e-9)


@pytest.mark.parametrize("form", [sparse.csr_array, da.from_array])
def test_a_bootstrap_by_weights_matches_the_normal_theory(form):
    X = datasets.noise(2000, 3) * [3, 2, 1]
    low, high = analysis.bootstrap(PCA(2).fit(X), form(X), 100, 0.68).explained_variance
    assert_close((high - low) / 2, np.array([9, 4]) * (2 / 2000) ** 0.5, rtol=0.25)


@pytest.mark.parametrize(("frequencies", "narrowing"), [(True, 3), (False, 1)])
def test_only_frequency_weights_narrow_a_bootstrap(frequencies, narrowing):
    options = {"sample_weight": np.full(80, 9), "frequency_weights": frequencies}
    pca = PCA(2).fit(DATA, sample_weight=9)
    heavy = analysis.bootstrap(pca, DATA, 400, **options).explained_variance
    plain = analysis.bootstrap(PLAIN, DATA, 400).explained_variance
    found = (plain.high - plain.low) / (heavy.high - heavy.low)
    assert_close(found, narrowing, rtol=0.25)


def test_a_bootstrap_holds_only_the_tails_and_can_show_a_bar(capsys):
    X = datasets.exact(12, 2500, [30, 5]) + 0.002 * datasets.noise(12, 2500)
    pca = PCA(2).fit(X)
    analysis.bootstrap(pca, X, 2, progress=True)  # so that imports are not counted
    with allocating_less_than(2000 * pca.loadings_.nbytes * 0.7):
        found = analysis.bootstrap(pca, X, 2000, 0.98, progress=True)
    assert "2000/2000" in capsys.readouterr().err
    inside = (found.loadings.low < pca.loadings_) & (pca.loadings_ < found.loadings.high)
    assert inside.mean() > 0.99


def test_parallel_analysis_past_its_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="limit of 5,000"):
        PCA("parallel").fit(np.broadcast_to(1.0, (6000, 6000)))


@pytest.mark.parametrize("rule", ["parallel", "mle"])
def test_holes_are_not_taken_for_components(rule):
    X = datasets.with_holes(datasets.planted(1000, 20, 2, 2), 0.4)
    assert PCA(rule, missing="impute").fit(X).n_components_ == 2


def test_decisions_keep_a_frames_labels():
    pca, holes = PCA(2).fit(FRAME), FRAME.mask(FRAME > 2)
    mask, scores = analysis.inliers(pca, FRAME), analysis.least_squares_scores(pca, holes)
    assert mask.index.equals(FRAME.index)
    assert np.array_equal(mask, analysis.inliers(PLAIN, DATA))
    assert scores.index.equals(FRAME.index)
    assert_close(scores.to_numpy(), analysis.least_squares_scores(PLAIN, holes.values), atol=1e-9)
    months = pd.Series(FRAME.index.month_name(), FRAME.index)
    expected = analysis.cross_validate(PLAIN, DATA, folds=FRAME.index.month.to_numpy()).press
    for folds in (
        months,
        months.astype("category"),
        FRAME.index.to_period("M"),
        pl.Series([*months]),
    ):
        assert_close(analysis.cross_validate(pca, FRAME, folds=folds).press, expected, rtol=1e-9)
    with pytest.raises(ValueError, match="another index"):
        analysis.cross_validate(pca, FRAME, folds=months[::-1])
    with pytest.raises(ValueError, match="another order"):
        analysis.align(pca, PCA(2).fit(FRAME[list("edcba")]))
    assert list(analysis.align(pca, PLAIN).feature_names_in_) == list("abcde")


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (sparse.csr_array, {}),
        (lambda X: da.from_array(X, (30, 5)), {}),
        (pl.DataFrame, {}),
        (lambda X: pl.DataFrame(X).lazy(), {}),
        (lambda X: X.T, {"sample_axes": 1}),
        (lambda X: X.reshape(8, 10, 5), {"sample_axes": (0, 1)}),
        (lambda X: xr.DataArray(X.T, dims=["x", "time"]), {"sample_axes": "time"}),
        (lambda X: np.c_[X, np.full(80, np.nan)], {"missing": "skip"}),
        (lambda X: np.c_[X, X], {"feature_weight": [1] * 5 + [0] * 5}),
        (np.asarray, {"whiten": "zca", "svd_solver": "gram_eigh"}),
    ],
)
def test_decisions_on_the_same_rows_in_another_form(form, options):
    data = DATA + np.outer(np.arange(80) < 8, [9, -9, 9, 0, 0])
    pca, plain = PCA(2, **options).fit(X := form(data)), PCA(2).fit(data)
    for function in (analysis.inliers, lambda *given: analysis.cross_validate(*given).press):
        assert_close(np.ravel(function(pca, X)) * 1.0, function(plain, data) * 1.0, rtol=1e-9)


def test_rotated_components_that_coincide_raise():
    with pytest.raises(ValueError, match="coincide"):
        correlations_after(np.linalg.inv([[1, 0], [1, 1e-4]]))
