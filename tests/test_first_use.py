"""What a newcomer meets: errors for the usual mistakes, and the model in a notebook."""

import io
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn import decomposition
from sklearn.datasets import load_digits, load_iris

from anypca import PCA, analysis, convert, plot
from anypca import functional as F
from conformance import datasets
from conformance.oracle import SVD, assert_close

X = load_iris().data
FRAME = pd.DataFrame(X, columns=list("abcd"))
PLAIN, NAMED = PCA(2).fit(X), PCA(2).fit(FRAME)


@pytest.mark.parametrize("method", ["fit", "partial_fit", "transform"])
@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("iris.csv", "not a file or its name.*read_csv"),
        (b"iris.csv", "read_csv"),
        (Path("iris.csv"), "read_csv"),
        (io.StringIO("a,b"), "read_csv"),
        ({"a": [1, 2], "b": [3, 5]}, "keys 'a', 'b'.*DataFrame"),
        (load_iris(), "keys 'data'"),
        ([{"a": 1}, {"a": 2}], "DataFrame"),
        (load_iris(return_X_y=True), "pass the first alone"),
        (None, "X is None"),
        (load_iris, r"got function\.$"),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_what_is_not_a_table(method, given, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        getattr(PCA(2).fit(X), method)(given)


@pytest.mark.parametrize(
    "table",
    [X, torch.asarray(X), FRAME, pl.DataFrame(X), pl.DataFrame(X).lazy(), pa.table(FRAME)],
    ids=type,
)
def test_one_table_is_no_iterable_of_batches(table):
    with pytest.raises(TypeError, match=r"one table\. Pass it to fit"):
        PCA().fit_batches(table)


@pytest.mark.parametrize(
    ("given", "advice"), [("iris.csv", "read_csv"), ({"X": X}, "in a list"), (None, "iterable of")]
)
def test_what_else_is_no_iterable_of_batches(given, advice):
    with pytest.raises(TypeError, match=advice):
        PCA().fit_batches(given)


def test_the_advice_for_images_gives_the_pca_of_the_pixels():
    digits = load_digits()
    with pytest.raises(ValueError, match=r"an image is, pass sample_axes=0\..*=\(0, 1\)"):
        PCA(3).fit(digits.images)
    found = PCA(3, sample_axes=0).fit(digits.images).explained_variance_
    assert_close(found, SVD(digits.data).variances[:3], rtol=1e-9)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("count", "advice"),
    [
        (95, "For 95% of the variance, pass 0.95"),
        (99.9, "pass 0.999"),
        (100, "None keeps all"),
        ("95%", "pass 0.95"),
        (1.0, "None keeps all"),
        (2.0, "the int 2"),
        (5, "got 5. None keeps all"),
        (X, r"goes to fit, as in PCA\(2\).fit\(X\)"),
    ],
    ids=lambda x: str(x)[:9],
)
def test_a_count_that_was_meant_otherwise(method, count, advice):
    with pytest.raises(ValueError, match=advice):
        getattr(PCA(count), method)(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: PLAIN.transform(X.T),
        lambda: PLAIN.transform(X.T.tolist()),
        lambda: NAMED.transform(FRAME.T),
        lambda: PLAIN.inverse_transform(PLAIN.transform(X).T),
        lambda: PCA().partial_fit(X).partial_fit(X.T),
        lambda: F.transform(F.fit(X, 2), X.T),
    ],
)
def test_a_transposed_table(call):
    with pytest.raises(ValueError, match="transpose it"):
        call()


def test_only_a_table_that_would_fit_is_called_transposed():
    for model, rows in [(PLAIN, X[:5, :3]), (NAMED, FRAME.iloc[:4, :3])]:
        with pytest.raises(ValueError, match=r"^(?!.*transpose)"):
            model.transform(rows)


@pytest.mark.parametrize(
    "function", [plot.scores, plot.biplot, plot.outliers, analysis.cos2, analysis.cross_validate]
)
def test_the_model_comes_first(function):
    with pytest.raises(TypeError, match=rf"model comes first, as in {function.__name__}\(pca, X\)"):
        function(X, PLAIN)
    with pytest.raises(TypeError, match="from_sklearn"):
        function(decomposition.PCA(2).fit(X), X)
    with pytest.raises(TypeError, match=r"PCA\(2\).fit\(X\)"):
        function(PCA, X)


def test_a_plot_takes_rows_and_not_their_scores():
    with pytest.raises(ValueError, match="rows themselves"):
        plot.scores(PLAIN, PLAIN.transform(X))


@pytest.mark.parametrize("frame", [FRAME, pl.DataFrame(FRAME)], ids=type)
def test_the_advice_for_columns_in_another_order_works(frame):
    pca, X = PCA(2).fit(frame), frame[list("dcba")]
    with pytest.raises(ValueError, match="in its order: 'a', 'b', 'c', 'd'") as error:
        pca.transform(X)
    mended = eval(str(error.value).split("as in ")[-1].rstrip("."))
    assert_close(pca.transform(mended), PLAIN.transform(FRAME.values), atol=1e-12)


@pytest.mark.parametrize(
    ("library", "extra", "call"),
    [
        ("scipy", "stats", lambda: PCA(2).fit(X).outliers(X)),
        ("scipy", "stats", lambda: analysis.bootstrap(PLAIN, X, 20)),
        ("scipy", "stats", lambda: analysis.inliers(PLAIN, X)),
        ("tqdm", "progress", lambda: PCA().fit_batches([X], progress=True)),
        ("tqdm", "progress", lambda: analysis.bootstrap(PLAIN, X, 20, progress=True)),
        ("matplotlib", "plot", lambda: plot.scree(PLAIN)),
        ("matplotlib", "plot", lambda: plot.correlation_circle(PLAIN, X)),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, library, extra, call):
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=rf"needs {library}.*\[{extra}\]"):
        call()


def shown(pca):
    """The text that a browser would show. Any markup that a name slipped in would be lost."""
    return " ".join(ElementTree.fromstring(pca._repr_html_()).itertext())


def test_a_model_shows_its_parameters_and_then_its_summary():
    pca = PCA(2, whiten="zca")
    for text in ("PCA(n_components=2, whiten='zca')", "Not fitted", "svd_solver 'auto'"):
        assert text in shown(pca)
    assert "PC1" not in shown(pca)
    for text in ("150 rows of 4 features", "PC2 0.49262 5.31% 97.77%", "c (+0.86)"):
        assert text in shown(pca.fit(FRAME))


def test_names_stay_text_in_a_notebook():
    names = ["<script>alert(1)</script>", "a & b", "$x$", "\x00"]
    weights = pd.Series(1.0, names)
    pca = PCA(feature_weight=weights[::1]).fit(FRAME.set_axis(names, axis=1))
    assert all(name in shown(pca) for name in names[:3])
    assert "<script" not in pca._repr_html_()


@pytest.mark.parametrize("half_life", [None, 50])
def test_showing_a_stream_does_not_solve_it(monkeypatch, half_life):
    pca = PCA(2, half_life=half_life).partial_fit(X[:1])
    with monkeypatch.context() as patch:
        patch.setattr(np.linalg, "eigh", None)
        assert "1 row of 4 features" in shown(pca)
        assert "150 rows of 4 features" in shown(pca.partial_fit(X[1:]))
        assert "PC1" not in shown(pca)
    pca.transform(X)
    assert "PC1" in shown(pca)
    assert "PC1" not in shown(pca.partial_fit(X))


def test_a_large_model_shows_its_first_components():
    text = shown(PCA(feature_weight=[1.0] * 300).fit(datasets.decaying(400, 300)))
    assert "PC10 " in text
    assert "290 more" in text
    assert len(text) < 2000


def test_a_model_without_a_summary_says_why():
    assert "stack of shape (3,)" in shown(PCA(2, batched=True).fit(X.reshape(3, 50, 4)))
    assert "explained_variance_" in shown(convert.from_components(PLAIN.components_))
    pca = PCA(2).fit(X)
    pca.explained_variance_ = [3.0, 2.0, 1.0]
    assert "explained_variance_" in shown(pca)
