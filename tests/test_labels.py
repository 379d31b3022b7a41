"""Labels are checked where both sides have them, and come back as they were."""

import datetime
import io
import json

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import xarray as xr

from anypca import PCA, analysis, plot
from anypca.convert import from_components
from conformance import datasets
from conformance.oracle import SVD, assert_close, signed

from .test_saving import FIXTURES, rewrite

X = datasets.decaying(40, 4)
FRAME = pd.DataFrame(X, columns=list("abcd"))
TABLE = xr.DataArray(X, {"row": np.arange(40), "gene": list("abcd")})
AXES = signed(SVD(X).axes)
SCORES = (X - X.mean(axis=0)) @ AXES.T


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def reloaded(pca):
    pca.save(file := io.BytesIO())
    return PCA.load(io.BytesIO(file.getvalue()))


PER_ROW = {
    "fit": lambda X, x: PCA(2).fit(X, sample_weight=x),
    "fit_transform": lambda X, x: PCA(2).fit_transform(X, sample_weight=x),
    "partial_fit": lambda X, x: PCA(2).partial_fit(X, sample_weight=x),
    "extra": lambda X, x: analysis.correlations(PCA(2).fit(X), X, x),
    "labels": lambda X, x: plot.scores(PCA(2).fit(X), X, labels=x),
    "names": lambda X, x: plot.biplot(PCA(2).fit(X), X, names=x),
}


@pytest.mark.parametrize("call", PER_ROW)
@pytest.mark.parametrize("kind", ["frame", "array", "dask"])
def test_row_labels_in_another_order_are_refused(call, kind):
    order, given = np.argsort(X[:, 0]), pd.Series(1.0 + np.arange(40) % 3)
    rows = TABLE[order] if kind == "array" else FRAME.iloc[order]
    rows = dd.from_pandas(rows, 2, sort=False) if kind == "dask" else rows
    for other in (given, xr.DataArray(given, {"row": given.index})):
        with pytest.raises(ValueError, match=r"another order.*Reindex.*bare values"):
            PER_ROW[call](rows, other)
    PER_ROW[call](rows, given.reindex(order))
    PER_ROW[call](rows, given.to_numpy())


def test_plot_labels_are_matched_by_dimension_name():
    field = xr.DataArray(X[:36].reshape(6, 6, 4), dims=("a", "b", "x"))
    groups = xr.DataArray(np.triu(np.ones((6, 6), int)), dims=("a", "b"))
    pca = PCA(2, sample_axes=("a", "b")).fit(field)
    dots = plot.scores(pca, field, labels=groups.T).collections[0]
    first = np.all(dots.get_facecolors()[:, :3] == plt.cm.tab10(0)[:3], axis=1)
    expected = pca.transform(field).values[groups.values == 0, 0]
    assert_close(np.sort(dots.get_offsets().data[first, 0]), np.sort(expected))


NAMED = {
    "pandas": lambda names: FRAME[names],
    "lazy": lambda names: pl.from_pandas(FRAME[names]).lazy(),
    "batch": lambda names: pa.RecordBatch.from_pandas(FRAME[names]),
    "array": lambda names: TABLE.sel(gene=names),
    "renamed array": lambda names: TABLE.sel(gene=names).rename(gene="feature"),
}


@pytest.mark.parametrize("later", NAMED)
@pytest.mark.parametrize("first", NAMED)
def test_whatever_names_its_features_is_checked(first, later):
    pca, reordered = (PCA().partial_fit(NAMED[first](list("abcd"))), NAMED[later](list("bacd")))
    assert_close(pca.transform(NAMED[later](list("abcd"))), SCORES, atol=1e-9)
    for call in (pca.transform, pca.partial_fit, reloaded(pca).score):
        with pytest.raises(ValueError, match="order"):
            call(reordered)
    with pytest.raises(ValueError, match="order"):
        pca.merge(PCA().fit(reordered))


def test_a_square_data_array_that_was_transposed():
    square = xr.DataArray(X[:4], dims=("row", "gene"))
    with pytest.raises(ValueError, match="Transpose"):
        PCA(2).fit(square).transform(square.T)


@pytest.mark.parametrize("chosen", [[1, 2], [2, 0, 1], [1]])
@pytest.mark.parametrize("kind", ["pandas", "polars", "array", "named array"])
def test_our_own_scores_are_matched_by_label(kind, chosen):
    pca = PCA(3, sample_axes="row" if kind == "named array" else None).fit(TABLE)
    if "array" in kind:
        scores = xr.DataArray(SCORES[:, chosen], {"row": TABLE.row, "component": chosen})
        scores = scores.T if kind == "named array" else scores
    else:
        columns = {f"pca{i}": SCORES[:, i] for i in chosen}
        scores = (pd if kind == "pandas" else pl).DataFrame(columns)
    expected = SCORES[:, chosen] @ AXES[chosen] + X.mean(axis=0)
    assert_close(np.asarray(pca.inverse_transform(scores)), expected, atol=1e-9)
    with pytest.raises(ValueError, match="has only 1 components"):
        pca.truncate(1).inverse_transform(scores)


def test_one_component_selected_from_the_scores():
    pca = PCA(3, sample_axes="row")
    rebuilt = pca.inverse_transform(pca.fit_transform(TABLE).sel(component=1))
    assert_close(rebuilt.values, SCORES[:, 1:2] * AXES[1] + X.mean(axis=0), atol=1e-9)
    assert "component" not in rebuilt.coords


DAYS = pd.date_range("2020-03-28", periods=4, name="day")
COLUMNS = {
    "dates": DAYS,
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "offset": DAYS.tz_localize(datetime.timezone(datetime.timedelta(hours=-3.5))),
    "periods": pd.period_range("2020-01", periods=4, freq="M"),
    "durations": pd.to_timedelta([1, 2, 3, 4], "s"),
    "calendar days": pd.Index(DAYS.date),
    "levels": pd.MultiIndex.from_product([["x", "y"], DAYS[:2]], names=["site", "day"]),
    "intervals": pd.interval_range(0, 4),
    "categories": pd.CategoricalIndex(list("dcba"), list("dcba"), ordered=True),
    "named text": pd.Index(list("abcd"), name="gene"),
    "text as objects": pd.Index(list("abcd"), object, name="gene"),
    "nullable text": pd.Index(list("abcd"), "string", name="gene"),
    "mixed": pd.Index([400.5, "b", 3, (1, 2)]),
    "floats": pd.Index([0.1, 0.2, 0.3, np.nan], dtype="f4"),
}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("kind", COLUMNS)
def test_column_labels_come_back_as_they_were(kind, saved):
    frame = pd.DataFrame(X, columns=COLUMNS[kind])
    pca = reloaded(reloaded(PCA(2).fit(frame))) if saved else PCA(2).fit(frame)
    pd.testing.assert_index_equal(pca.label(pca.components_).columns, frame.columns)
    frequencies = (getattr(x.columns, "freq", None) for x in (pca.label(pca.components_), frame))
    assert len(set(frequencies)) == 1
    assert_close((frame - pca.label(pca.mean_)).to_numpy(), X - X.mean(0), atol=1e-12)
    assert_close(frame[pca.feature_names_in_].to_numpy(), X)
    assert_close(pca.transform(frame), SCORES[:, :2], atol=1e-9)
    assert analysis.blame(pca, X).q.columns.equals(frame.columns)


@pytest.mark.parametrize(
    "kind", ["stacked", "calendar", *sorted(COLUMNS.keys() - {"levels", "mixed"})]
)
def test_coordinates_names_and_attributes_outlast_saving(kind):
    attrs = {"units": "K", "range": np.array([0.0, 400]), "level": 5}
    field = xr.DataArray(X, dims=("time", "x"), name="sst", attrs=attrs)
    if kind == "stacked":
        grid = xr.DataArray(
            X.reshape(40, 2, 2),
            {"lat": [-5.0, 5], "lon": ["e", "w"]},
            ("time", "lat", "lon"),
            "sst",
            attrs,
        )
        field = grid.stack(x=("lat", "lon"))
    elif kind == "calendar":
        days = xr.date_range("2000-02-29", periods=4, calendar="360_day", use_cftime=True)
        field = field.assign_coords(x=days, also=("x", days.values))
    else:
        field = field.assign_coords(x=COLUMNS[kind].rename(None))
    pca = reloaded(reloaded(PCA(sample_axes="time").fit(field)))
    rebuilt = pca.inverse_transform(pca.transform(field))
    assert_close((field - rebuilt).values, 0 * X, atol=1e-12)
    for result in (rebuilt, pca.residuals(field), pca.impute(field)):
        xr.testing.assert_identical(result.copy(data=X), field)


@pytest.mark.parametrize("frame", [pl.from_pandas(FRAME), pa.table(FRAME)])
def test_a_loaded_model_labels_in_the_library_of_its_fit(frame):
    pca = reloaded(PCA(2).fit(frame))
    assert type(pca.label(pca.loadings_)) is type(pca.summary().to_frame()) is type(frame)


def test_labels_that_an_older_file_holds_as_text_still_match(tmp_path):
    (path := tmp_path / "model.npz").write_bytes((FIXTURES / "version_1.npz").read_bytes())
    rewrite(path, lambda header, _: header.update(names=list(map(str, DAYS))))
    pca, frame = PCA.load(path), pd.DataFrame(X, columns=DAYS)
    assert_close(pca.transform(frame), pca.transform(X))
    with pytest.raises(ValueError, match="another order"):
        pca.transform(frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    "change",
    [
        {"zone": "dateutil//etc/hostname"},
        {"kind": "pickle"},
        {"utc": {"kind": "numpy"}},
        {"kind": "objects", "values": [1]},
    ],
    ids=json.dumps,
)
def test_corrupt_labels_are_refused_on_loading(tmp_path, change):
    PCA(2).fit(pd.DataFrame(X, columns=COLUMNS["zoned"])).save(path := tmp_path / "a.npz")
    rewrite(path, lambda header, _: header["encoded_names"].update(change))
    with pytest.raises(ValueError, match="is corrupt"):
        PCA.load(path)


def test_saved_feature_weights_keep_their_labels():
    weights = pd.Series([1.0, 2, 3, 4], FRAME.columns)
    for given in (weights, xr.DataArray(weights, {"gene": list("abcd")})):
        pca = reloaded(PCA(2, feature_weight=given).fit(FRAME))
        expected = SVD(X * weights.to_numpy() ** 0.5).variances[:2]
        assert_close(pca.fit(FRAME).explained_variance_, expected, rtol=1e-9)
        with pytest.raises(ValueError, match="another order"):
            pca.fit(FRAME[list("dcba")])


def test_that_a_fit_was_weighted_outlasts_saving():
    masked = reloaded(PCA(2).fit(X, sample_weight=np.arange(40) < 30))
    for pca in (masked, PCA.load(FIXTURES / "version_1_stream.npz")):
        with pytest.raises(ValueError, match="fitted with weights"):
            analysis.correlations(pca, X, X)


@pytest.mark.parametrize("turned", [False, True])
def test_set_output_governs_results_in_the_datas_layout(turned):
    frame = FRAME.set_axis(pd.date_range("2020", periods=40))
    frame = frame.T if turned else frame
    pca = PCA(2, sample_axes=int(turned)).set_output(transform="pandas")
    scores = pca.fit_transform(frame)
    assert scores.index.equals(frame.axes[turned])
    assert list(pca.feature_names_in_) == list("abcd")
    pd.testing.assert_frame_equal(pca.impute(frame), frame)
    rebuilt = pca.inverse_transform(scores)
    assert type(rebuilt) is np.ndarray
    pd.testing.assert_frame_equal(pca.residuals(frame), frame - rebuilt)


def test_a_control_chart_over_periods():
    frame = FRAME.set_axis(pd.period_range("2020-01", periods=40, freq="M"))
    ax = plot.control_chart(PCA(2).fit(frame), frame)
    assert ax.lines[0].get_xdata()[1] == np.datetime64("2020-02-01")


WEATHER = xr.Dataset(
    {
        "wind": (("time", "lat"), X[:, :3].astype("f4"), {"units": "m/s"}),
        "index": ("time", X[:, 3]),
    },
    {"time": pd.date_range("2020", periods=40), "lat": [-30, 0, 60]},
    {"title": "weather"},
)


@pytest.mark.parametrize("saved", [False, True])
def test_a_dataset_gives_datasets(saved):
    weights = xr.Dataset({"index": 9.0, "wind": 1 + abs(WEATHER.lat) / 30})
    pca = PCA(sample_axes="time", feature_weight=weights).fit(WEATHER)
    pca = reloaded(pca) if saved else pca
    assert_close(pca.explained_variance_, SVD(X * np.sqrt([2, 1, 3, 9])).variances, rtol=1e-5)
    rebuilt = pca.inverse_transform(pca.transform(WEATHER[["index", "wind"]]))
    xr.testing.assert_allclose(rebuilt, WEATHER)
    assert (rebuilt.attrs, rebuilt.wind.attrs) == (WEATHER.attrs, {"units": "m/s"})
    maps = pca.label(pca.components_, axis=1)
    assert (maps.wind.dims, maps["index"].dims) == (("component", "lat"), ("component",))
    assert_close(maps.wind.values, pca.components_[:, :3])
    assert "wind, lat=60" in str(pca.summary())
    assert_close(pca.fit(WEATHER).components_[:, :3], maps.wind.values, atol=1e-12)
    assert analysis.blame(pca.truncate(2), WEATHER).q.wind.dims == ("time", "lat")
    assert plot.correlation_circle(pca, WEATHER).has_data()


def test_a_dataset_that_does_not_match():
    pca, options = PCA(2, sample_axes="time").fit(WEATHER), {"sample_axes": "time"}
    for call, message in [
        (lambda: pca.transform(WEATHER[["wind"]]), r"variables \['wind'\]"),
        (lambda: pca.transform(WEATHER.wind), "saw a Dataset"),
        (lambda: pca.transform(WEATHER.isel(lat=[2, 1, 0])), "Coordinate 'lat'"),
        (lambda: pca.fit(WEATHER.assign(area=WEATHER.lat)), "'area' has only"),
        (lambda: pca.fit(WEATHER.assign(when=WEATHER.time)), "'when' holds datetime"),
        (lambda: pca.fit(WEATHER.where(WEATHER.lat < 60)), "feature wind, lat=60"),
        (lambda: PCA(feature_weight=WEATHER.lat**2, **options).fit(WEATHER), "'index'"),
        (lambda: pca.merge(PCA(2, **options).fit(WEATHER[["index", "wind"]])), "equal features"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_the_levels_of_a_stack_are_named_and_checked():
    field = xr.DataArray(X.reshape(2, 20, 4), {"level": [850, 500]}, ("level", "time", "x"))
    pca = reloaded(PCA(2, batched=True, sample_axes="time").fit(field))
    maps = pca.label(pca.components_)
    assert maps.dims == ("level", "component", "x")
    assert_close(maps.sel(level=500).values, signed(SVD(X[20:]).axes[:2]), atol=1e-9)
    scores = pca.transform(field.transpose())
    assert scores.dims == ("level", "time", "component")
    for call, given in [(pca.transform, field), (pca.inverse_transform, scores)]:
        with pytest.raises(ValueError, match="Coordinate 'level'"):
            call(given[::-1])


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_of_vectors(library):
    rows = X[:, 1:].tolist()
    pca = PCA(2).fit(library({"a": X[:, 0], "v": rows}))
    assert list(pca.feature_names_in_) == ["a", "v[0]", "v[1]", "v[2]"]
    holed = pca.impute(library({"a": X[:, 0], "v": [None, *rows[1:]]}))
    assert_close(holed, pca.impute(np.r_[[[X[0, 0], *[np.nan] * 3]], X[1:]]))
    with pytest.raises(ValueError, match="'v' holds vectors of 3 and of 2 entries"):
        pca.transform(library({"a": X[:, 0], "v": [*rows[1:], [1.0, 2.0]]}))
    with pytest.raises(TypeError, match="'v'"):
        PCA(2).fit(library({"a": X[:, 0], "v": [["x", "y"]] * 40}))


def test_a_datasets_variables_are_checked_against_a_frames_columns():
    pca = PCA(sample_axes="index").fit(FRAME.to_xarray())
    assert_close(pca.transform(FRAME), SCORES, atol=1e-9)
    with pytest.raises(ValueError, match="another order"):
        pca.transform(FRAME[list("dcba")])


@pytest.mark.parametrize("name", [None, "id"])
def test_a_stored_pandas_index_is_no_feature(tmp_path, name):
    FRAME.set_axis(pd.Index(np.arange(40) ** 2, name=name)).to_parquet(
        path := tmp_path / "a.parquet"
    )
    dataset = pyarrow.dataset.dataset(path)
    for given in [dataset, dataset.to_table(), *[pl.scan_parquet(path)] * (name is None)]:
        pca = PCA().fit(given)
        assert list(pca.feature_names_in_) == list("abcd")
        assert_close(pca.transform(given), SCORES, atol=1e-9)


@pytest.mark.parametrize("output", ["pandas", "polars"])
@pytest.mark.parametrize("given", [TABLE, pd.DataFrame(X)], ids=["array", "numbered"])
def test_a_model_takes_its_own_frames(given, output):
    pca = PCA().set_output(transform=output).fit(given)
    assert_close(pca.transform(pca.impute(given)).to_numpy(), SCORES, atol=1e-9)


def test_the_same_labels_in_another_type():
    days, waves = pd.date_range("2020", periods=40), [400.1, 400.2, 400.3, 400.4]
    weights = pd.Series(1.0, days.as_unit("s"))
    pca = PCA().fit(pd.DataFrame(X, days, waves), sample_weight=weights)
    assert_close(pca.transform(pd.DataFrame(X, None, np.float32(waves))), SCORES, atol=1e-9)
    scores = xr.DataArray(SCORES[:, ::-1], {"row": days, "component": [3.0, 2, 1, 0]})
    assert_close(pca.inverse_transform(scores), X, atol=1e-9)


def test_default_dimension_names_only_count_axes():
    scores = PCA().fit(xr.DataArray(X)).transform(xr.DataArray(X.reshape(4, 10, 4)))
    assert_close(scores, SCORES.reshape(4, 10, 4), atol=1e-9)


def test_a_batch_that_shows_no_vector():
    table = pl.DataFrame({"v": [None, *X.tolist()]})
    pca = PCA(missing="skip").fit_batches([table[:0], table, table[:0], table[:1]])
    assert pca.transform(table.lazy().head(0)).shape == (0, 4)
    assert np.isnan(pca.transform(table[:1])).all()
    assert_close(pca.transform(table[1:]), SCORES, atol=1e-9)


def test_extra_variables_from_a_lazy_frame():
    lazy = pl.from_pandas(FRAME).lazy()
    found = analysis.correlations(PCA().fit(lazy), lazy, lazy.select("b"))
    assert_close(found[:, 1:].to_numpy()[0], np.corrcoef(X[:, 1], SCORES.T)[0, 1:], atol=1e-9)


def test_the_labels_of_assigned_arrays_are_checked_and_kept():
    pca, turned = PCA(2).fit(FRAME), FRAME[list("dcba")]
    axes, mean = pca.label(pca.components_), FRAME.mean()
    for attempt in [
        lambda: setattr(pca, "mean_", turned.mean()),
        lambda: setattr(pca, "mean_", turned.mean().to_xarray()),
        lambda: setattr(pca, "components_", axes[turned.columns]),
        lambda: from_components(axes, mean=turned.mean()),
        lambda: from_components(axes, mean=mean).transform(turned),
        lambda: from_components(axes.to_numpy(), mean=mean).transform(turned),
    ]:
        with pytest.raises(ValueError, match="in another order"):
            attempt()
    # pandas numbers the columns of a frame that was given no labels.
    pca.components_, pca.mean_ = pd.DataFrame(axes.to_numpy()), mean
    expected = (FRAME - mean) @ axes.T
    for model in (pca, from_components(axes, mean=mean)):
        assert_close(model.transform(FRAME), expected, atol=1e-12)


def test_weights_that_went_by_position_are_checked_once_there_are_names():
    weights = pd.Series([1.0, 2, 3, 4], list("dcba"))
    pca = PCA(feature_weight=weights).partial_fit(X)
    named = PCA(feature_weight=weights.to_numpy()).partial_fit(FRAME)
    for call in (
        lambda: pca.partial_fit(FRAME),
        lambda: pca.merge(named),
        lambda: named.merge(pca),
    ):
        with pytest.raises(ValueError, match=r"feature_weight's labels.*another order"):
            call()
    assert pca.partial_fit(FRAME[list("dcba")]).n_samples_ == 80


def test_a_named_stack_must_come_first():
    field = xr.DataArray(X.reshape(10, 4, 4), dims=("time", "level", "x"))
    for given in (field, field.to_dataset(name="a")):
        with pytest.raises(ValueError, match=r"leaves none.*transpose"):
            PCA(2, batched=True, sample_axes="time").fit(given)
