"""How rotations, cross-validations and outlier tests show themselves, and become frames."""

import pickle
from xml.etree import ElementTree

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from scipy.linalg import subspace_angles

from anypca import PCA, analysis
from conformance import datasets
from conformance.oracle import SVD, assert_close

HOSTILE = '<script>alert("&")</script>$x$'
DATA = datasets.planted(80, 5, 2, 0.5)
DATA[50, 0] += 30
FRAME = pd.DataFrame(DATA, [f"{HOSTILE}{i}" for i in range(80)], [HOSTILE, *"bcde"])
KINDS = {
    pd.DataFrame: FRAME,
    pl.DataFrame: pl.DataFrame(DATA),
    pa.Table: pl.DataFrame(DATA).to_arrow(),
}


def cells(result):
    page = ElementTree.fromstring(result._repr_html_())
    assert {x.tag for x in page.iter()} <= {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    return [[cell.text or "" for cell in row] for row in page.iter("tr")]


def test_a_rotation_is_a_labelled_table():
    rotation = analysis.rotate(PCA(2, scale=True).fit(FRAME), "oblimin")
    header, first, *_, variances, _, correlations = cells(rotation)
    svd = SVD(DATA, scale=True)
    communalities = svd.variances[:2] @ svd.axes[:2] ** 2
    assert (header, first[0]) == (["", "rotated0", "rotated1", "Communality"], HOSTILE)
    assert_close(
        [*map(float, first[1:])], [*rotation.loadings.iloc[0], communalities[0]], atol=1e-3
    )
    assert (variances[0], correlations[0]) == ("Variance", "Correlation with rotated1")
    assert HOSTILE in repr(rotation)
    assert rotation.structure.index.equals(FRAME.columns)
    assert_close(rotation.communalities[FRAME.columns], communalities, rtol=1e-9)
    assert len(cells(analysis.rotate(PCA(2).fit(datasets.planted(50, 5000, 2, 0.1))))) < 70


def test_the_outlier_tests_show_their_flagged_rows():
    tests = analysis.monitor(PCA(2).fit(FRAME[:50]), FRAME)
    assert [f"{HOSTILE}50", "yes"] in [[row[0], row[-1]] for row in cells(tests)]
    assert len(cells(tests)) <= 21
    assert "of 80 rows" in repr(tests)
    assert tests.to_frame().index.equals(FRAME.index)
    assert len(cells(analysis.monitor(PCA(2).fit(DATA), DATA[:0]))) == 1


@pytest.mark.parametrize(
    ("X", "kind"),
    [
        *((X, kind) for kind, X in KINDS.items()),
        *(
            (make(DATA), pd.DataFrame)
            for make in (np.array, torch.tensor, da.from_array, xr.DataArray)
        ),
    ],
    ids=lambda x: type(x).__module__,
)
def test_frames_are_of_the_inputs_kind(X, kind):
    pca, svd = PCA(2).fit(X), SVD(DATA)
    validation, tests = analysis.cross_validate(pca, X), analysis.monitor(pca, X, fitted=False)
    press, _, best = validation
    errors, table = pickle.loads(pickle.dumps(validation)).to_frame(), tests.to_frame()
    assert type(errors) is type(table) is kind
    assert_close(np.asarray(errors["press"]), np.asarray(press))
    assert np.flatnonzero(np.asarray(errors["best"])).tolist() == [best]
    assert [row[0] for row in cells(validation)] == ["Components", "0", "1", "2"]
    t2 = np.sum((svd.standardised @ svd.axes[:2].T) ** 2 / svd.variances[:2], axis=1)
    assert_close(np.asarray(table["t2"]), t2, rtol=1e-9)
    assert np.asarray(table["flagged"]).dtype == bool
    assert len(cells(tests)) == 1 if isinstance(X, da.Array) else len(cells(tests)) > 10


def test_rows_along_two_dimensions():
    field = xr.DataArray(DATA.reshape(2, 40, 5), {"site": ["n", "s"]}, ["site", "day", "sensor"])
    tests = analysis.monitor(PCA(2, sample_axes=("site", "day")).fit(field), field)
    assert tests.to_frame().loc[("s", 10), "flagged"]
    assert "('s', 10)" in [row[0] for row in cells(tests)]


@pytest.mark.parametrize("loaded", [False, True])
def test_a_member_of_a_labelled_stack_keeps_the_features_labels(loaded, tmp_path):
    labels = {"site": ["n", "s"], "sensor": list("abcde")}
    field = xr.DataArray(DATA.reshape(2, 40, 5), labels, ["site", "day", "sensor"])
    stack = PCA(2, sample_axes="day", batched=True).fit(field)
    stack.save(path := tmp_path / "stack.npz")
    one = analysis.member(PCA.load(path) if loaded else stack, 1)
    one.save(path)
    for each in (one, PCA.load(path)):
        scores = each.transform(field.sel(site="s"))
        assert_close(scores.var("day", ddof=1).values, SVD(DATA[40:]).variances[:2], rtol=1e-9)
        assert analysis.rotate(each).communalities.sensor.values.tolist() == list("abcde")


@pytest.mark.parametrize("sample_axes", [None, 1, -2])
def test_a_member_of_a_data_array_that_was_read_by_position_can_be_saved(sample_axes, tmp_path):
    field = xr.DataArray(DATA.reshape(2, 40, 5), {"sensor": list("abcde")}, ["n", "t", "sensor"])
    one = analysis.member(PCA(2, sample_axes=sample_axes, batched=True).fit(field), 1)
    one.save(path := tmp_path / "one.npz")
    scores = PCA.load(path).transform(field[1])
    assert_close(np.var(scores, axis=0, ddof=1), SVD(DATA[40:]).variances[:2], rtol=1e-9)


def test_angles_match_named_stacks_by_name():
    def fitted(rows):
        return PCA(2, sample_axes="day", batched=True).fit(rows)

    field = xr.DataArray(DATA.reshape(2, 2, 20, 5), dims=["site", "year", "day", "sensor"])
    stack, first_year = fitted(field), fitted(field.isel(year=0))
    assert analysis.angles(stack, fitted(field.transpose("year", "site", ...))).max() < 1e-7
    spans = [SVD(x).axes[:2].T for x in DATA.reshape(4, 20, 5)]
    expected = [subspace_angles(spans[i], spans[i // 2 * 2])[::-1] for i in range(4)]
    assert_close(analysis.angles(stack, first_year).reshape(4, 2), expected, atol=1e-7)
    # The dimensions that only the second has come first.
    assert_close(
        analysis.angles(first_year, stack).swapaxes(0, 1).reshape(4, 2), expected, atol=1e-7
    )


def test_rows_may_be_labelled_by_bytes():
    rows = pd.DataFrame(DATA, [b"\xff"] * len(DATA))
    assert cells(analysis.monitor(PCA(2).fit(rows), rows))[1][0] == r"b'\xff'"
