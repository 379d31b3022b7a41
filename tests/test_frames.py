"""pandas and polars."""

import datetime
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from scipy import sparse

from anypca import PCA
from conformance import datasets
from conformance.oracle import assert_accurate, assert_close

from .counting import allocating_less_than

DATA = np.round(datasets.decaying(60, 4) * 10)
COLUMNS = dict(zip("abcd", DATA.T, strict=True))
SCORES = PCA(2).fit_transform(DATA)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_names_are_kept_and_checked(frame):
    pca = PCA(2).fit(frame(COLUMNS))
    assert list(pca.feature_names_in_) == list("abcd")
    assert_close(pca.transform(frame(COLUMNS)), SCORES, atol=1e-12)
    assert_close(pca.transform(DATA), SCORES, atol=1e-12)
    for call in (pca.transform, pca.partial_fit, pca.score, pca.outliers):
        with pytest.raises(ValueError, match="in another order: 'b', 'a'"):
            call(frame(COLUMNS)[list("bacd")])
    with pytest.raises(ValueError, match="missing: 'd'; not seen in fit: 'e'"):
        pca.transform(frame(dict(zip("abce", DATA.T, strict=True))))
    assert not hasattr(pca.fit(DATA), "feature_names_in_")


def test_integer_labels_are_checked_too(tmp_path):
    frame = pd.DataFrame(DATA)
    PCA(2).fit(frame).save(tmp_path / "model.npz")
    pca = PCA.load(tmp_path / "model.npz")
    assert list(pca.feature_names_in_) == [0, 1, 2, 3]
    assert_close(pca.transform(frame), SCORES, atol=1e-12)
    with pytest.raises(ValueError, match="in another order: 3, 0"):
        pca.transform(frame[[3, 1, 2, 0]])


def test_labels_of_other_kinds():
    for labels in (
        pd.MultiIndex.from_product([["x", "y"], [1, 2]]),
        pd.date_range("2020", periods=4),
        [400.5, 401.0, "b", 3],
    ):
        frame = pd.DataFrame(DATA, columns=labels).astype({labels[0]: "Int64"})
        assert_close(PCA(2).fit_transform(frame), SCORES, atol=1e-12)
        assert len(PCA(2).fit(frame).get_feature_names_out(frame.columns)) == 2


DAY = datetime.date(2020, 1, 1)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS).assign(odd="1.5"),
        pd.DataFrame(COLUMNS).assign(odd=pd.Timestamp(DAY)),
        pd.DataFrame(COLUMNS).assign(odd=pd.Categorical([1, 2] * 30)),
        pl.DataFrame(COLUMNS).with_columns(odd=DAY),
        pl.DataFrame(COLUMNS).with_columns(odd=pl.lit("x").cast(pl.Categorical)),
    ],
)
def test_columns_that_are_not_numbers_are_named(frame):
    with pytest.raises(TypeError, match="'odd'"):
        PCA(2).fit(frame)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS).astype("Float64"),
        pd.DataFrame(COLUMNS).astype({"a": "Int64", "b": "f4", "c": "u1", "d": object}),
        pd.DataFrame(COLUMNS).astype({"a": pd.SparseDtype(float, 0)}),
        pd.DataFrame(COLUMNS).assign(a=[Decimal(x) for x in COLUMNS["a"]]),
        pl.DataFrame(COLUMNS).cast({"a": pl.Int16, "b": pl.Decimal(9, 2), "c": pl.Float32}),
    ],
)
def test_nullable_and_mixed_types_equal_clean_floats(frame):
    assert_close(PCA(2).fit_transform(frame), SCORES, atol=1e-12)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_float32_stays_float32_and_booleans_count(frame):
    narrow = frame({name: x.astype("f4") for name, x in COLUMNS.items()})
    assert PCA(2).fit_transform(narrow).dtype == np.float32
    flags = frame({name: x > 50 for name, x in COLUMNS.items()})
    assert_close(PCA(2).fit_transform(flags), PCA(2).fit_transform(DATA > 50), atol=1e-12)


@pytest.mark.parametrize(
    "kind", ["Int64", "Float64", "polars", "int64[pyarrow]", "double[pyarrow]"]
)
def test_nulls_are_missing_cells(kind):
    holes = DATA.copy()
    holes[::7, 2] = np.nan
    if kind == "polars":
        frame = pl.DataFrame(holes, schema=list("abcd")).fill_nan(None).cast(pl.Int32)
    else:
        frame = pd.DataFrame(holes, columns=list("abcd")).astype(kind)
    with pytest.raises(ValueError, match="column 'c'"):
        PCA(2).fit(frame)
    expected = PCA(2, missing="impute").fit_transform(holes)
    assert_close(PCA(2, missing="impute").fit_transform(frame), expected, atol=1e-9)


def test_a_float32_arrow_frame_with_a_null_stays_float32():
    frame = pd.DataFrame(COLUMNS).astype("float[pyarrow]")
    frame.loc[5, "c"] = None
    filled = PCA(2).fit(DATA.astype("f4")).impute(frame)
    assert filled.dtype == np.float32
    assert np.argwhere(filled != DATA).tolist() == [[5, 2]]
    assert np.isfinite(filled[5, 2])


def test_sparse_columns_stay_sparse():
    cells = sparse.random_array((20_000, 200), density=0.01, random_state=0)
    names = [f"gene {index}" for index in range(200)]
    frame = pd.DataFrame.sparse.from_spmatrix(cells, columns=names)
    frame = frame.astype(pd.SparseDtype(float, 0))
    X, pca = cells.toarray(), PCA(3)
    pca.fit(frame[:50])  # so that imports are not counted
    with allocating_less_than(X.nbytes / 2):
        scores = pca.fit_transform(frame)
    assert_accurate(pca, X)
    assert_close(scores, pca.transform(X), atol=1e-12)
    with pytest.raises(ValueError, match="in another order: 'gene 199'"):
        pca.transform(frame[names[::-1]])


@pytest.mark.parametrize("fill", [0.0, 50.0, np.nan])
def test_the_fill_value_of_sparse_columns_counts(fill):
    X = np.where(DATA > 52, DATA, fill)
    frame = pd.DataFrame(X, columns=list("abcd")).astype(pd.SparseDtype(float, fill))
    if np.isnan(fill):
        with pytest.raises(ValueError, match="NaN or infinity in column 'a'"):
            PCA(2).fit(frame)
    else:
        assert_accurate(PCA(2).fit(frame), X)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_each_column_of_a_mixed_frame_keeps_its_own_rounding(frame):
    a, b, c = datasets.noise(3, 60).astype("f4")
    columns = {"a": a, "b": b, "total": a + b, "time": 1.7e9 + c.astype("f8")}
    variances = PCA().fit(frame(columns)).explained_variance_
    assert list(variances > 0) == [True, True, True, False]
    assert variances.dtype == np.float64


def test_a_float16_frame_counts_as_float32():
    assert PCA(2).fit_transform(pd.DataFrame(DATA).astype("f2")).dtype == np.float32


def test_set_output_keeps_the_index():
    frame = pd.DataFrame(COLUMNS, index=pd.date_range("2020", periods=60))
    scores = PCA(2).set_output(transform="pandas").fit_transform(frame)
    assert scores.index.equals(frame.index)
    assert list(scores) == ["pca0", "pca1"]
    scores = PCA(2).set_output(transform="polars").fit_transform(frame)
    assert_close(scores["pca1"].to_numpy(), SCORES[:, 1], atol=1e-12)


def test_names_stay_text_in_a_summary():
    names = ["<script>alert(1)</script>", "a & b", "\x1b[2Jline\nbreak"]
    summary = PCA().fit(pd.DataFrame(DATA[:, :3], columns=names)).summary()
    assert "<script>" not in summary._repr_html_()
    assert "&lt;script&gt;" in summary._repr_html_()
    assert "\x1b" not in str(summary)
    assert len(str(summary).splitlines()) == 4


@pytest.mark.parametrize("names", [["PC1", "PC2"], [0, 1]])
def test_swapped_scores_are_refused(names):
    pca, scores = PCA(2).fit(DATA), pd.DataFrame(SCORES, columns=names)
    assert_close(pca.inverse_transform(scores), pca.inverse_transform(SCORES), atol=1e-12)
    with pytest.raises(ValueError, match="another order"):
        pca.inverse_transform(scores[names[::-1]])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_label_gives_a_frame_of_the_fitted_library(frame):
    pca = PCA(2, feature_weight=[1, 1, 0, 1]).fit(frame(COLUMNS))
    components, loadings = pca.label(pca.components_), pca.label(pca.loadings_)
    assert type(components) is type(loadings) is frame
    assert list(components.columns) == list("abcd")
    assert list(loadings.index if frame is pd.DataFrame else loadings["feature"]) == list("abcd")
    assert_close(loadings["pca1"].to_numpy()[[0, 1, 3]], pca.loadings_[[0, 1, 3], 1])
    assert np.isnan(components["c"].to_numpy()).all()
    assert_close(np.ravel(pca.label(pca.mean_)["d"]), DATA[:, 3].mean(), rtol=1e-12)


def test_zca_keeps_the_names():
    frame, pca = pd.DataFrame(COLUMNS), PCA(whiten="zca").set_output(transform="pandas")
    white = pca.fit_transform(frame)
    assert list(white) == list(pca.get_feature_names_out()) == list("abcd")
    assert_close(pca.inverse_transform(white), DATA, atol=1e-9)
    with pytest.raises(ValueError, match="another order"):
        PCA(feature_weight=frame.var()[::-1]).fit(frame)


def test_ordered_categories_that_are_numbers_are_their_values():
    answers = np.random.default_rng(0).choice([1, 2, 5, 7], (60, 3))
    ordered = pd.DataFrame(answers, columns=list("abc")).astype(
        pd.CategoricalDtype([7, 5, 2, 1], True)
    )
    for given in (ordered, pa.table(ordered), dd.from_pandas(ordered, 2)):
        assert_accurate(PCA().fit(given), answers.astype(float))
    for other in (ordered["a"].cat.as_unordered(), ordered["a"].cat.rename_categories(str)):
        with pytest.raises(TypeError, match="needs numbers"):
            PCA().fit(ordered.assign(a=other))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_column_of_arrow_tensors(order):
    images = datasets.noise(61, 2, 3).transpose(order)
    table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})[1:]
    others = [pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype)]
    for given in (table, table["image"], pyarrow.dataset.dataset(table), *others):
        assert_accurate(PCA().fit(given), images[1:].reshape(60, 6))


@pytest.mark.parametrize("kind", ["polars", "arrow", "dask"])
def test_a_lazy_column_of_vectors_that_starts_with_nulls(kind, monkeypatch):
    vectors = [None] * 20_000 + DATA.tolist()
    if kind == "dask":
        monkeypatch.setitem(dask.config.config["dataframe"], "convert-string", False)
        lazy = dd.from_pandas(pd.DataFrame({"v": vectors}), 3)
    else:
        table = pa.table({"v": vectors})
        lazy = pl.from_arrow(table).lazy() if kind == "polars" else pyarrow.dataset.dataset(table)
    assert_accurate(PCA(missing="skip").fit(lazy), DATA)


def test_a_library_that_is_too_old_is_named_with_the_release_that_is_needed(monkeypatch):
    monkeypatch.delattr(pl.LazyFrame, "collect_batches")
    with pytest.raises(ImportError, match=r"needs polars 1\.34 or later"):
        PCA().fit(pl.LazyFrame(COLUMNS))
