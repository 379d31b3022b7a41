"""Labelled fields, in memory, over Dask and from files."""

import io

import dask
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from anypca import PCA, plot
from conformance import datasets
from conformance.oracle import SVD, assert_accurate, assert_close, signed

from .counting import allocating_less_than


def ocean(times=40, latitudes=6, longitudes=10, dtype="f8"):
    coordinates = {
        "time": pd.date_range("2020", periods=times),
        "lat": ("lat", np.linspace(-80, 80, latitudes), {"units": "degrees_north"}),
        "lon": np.arange(longitudes) * 360 / longitudes,
    }
    rows = datasets.spread(times, latitudes * longitudes, 0.8 ** np.arange(20), mean=15)
    cells = rows.reshape(times, latitudes, longitudes).astype(dtype)
    field = xr.DataArray(cells, coordinates, list(coordinates))
    return field.where((abs(field.lat) > 30) | (field.lon > 100))


def model(field, k=3, **parameters):
    area = np.cos(np.deg2rad(field.lat))
    return PCA(k, sample_axes="time", feature_weight=area, missing="skip", **parameters)


def expected(field):
    """The three leading maps and their time series."""
    weighted = (field * np.cos(np.deg2rad(field.lat)) ** 0.5).values.reshape(len(field), -1)
    sea = ~np.isnan(weighted[0])
    svd, maps = SVD(weighted[:, sea]), np.full((3, len(sea)), np.nan)
    maps[:, sea] = signed(svd.axes[:3])
    return maps.reshape(3, *field.shape[1:]), svd.standardised @ maps[:, sea].T


FIELD = ocean()
MAPS, SERIES = expected(FIELD)


@pytest.mark.parametrize("times", [40, 80])
@pytest.mark.parametrize("lazy", [False, True])
def test_maps_and_time_series(times, lazy):
    field = ocean(times)
    maps, series = expected(field)
    given = field.chunk(time=15, lon=4) if lazy else field
    pca = model(field)
    scores = pca.fit_transform(given)
    rebuilt = pca.inverse_transform(scores)
    for result in (scores, rebuilt, pca.residuals(given), pca.outliers(given)):
        assert dask.is_dask_collection(result) == lazy
        assert result.time.equals(field.time)
    assert (scores.dims, rebuilt.dims) == (("time", "component"), field.dims)
    assert_close(scores.values, series, atol=1e-9)
    xr.testing.assert_allclose(rebuilt + pca.residuals(given), field)

    found = pca.label(pca.components_)
    assert found.dims == ("component", "lat", "lon")
    assert found.lat.identical(field.lat)
    np.testing.assert_allclose(found, maps, atol=1e-9)
    assert_close(pca.score(given), pca.score(field.values), rtol=1e-9)


def test_dimensions_are_matched_by_name():
    pca = model(FIELD).fit(FIELD)
    turned = FIELD.transpose("lon", "time", "lat")
    assert_close(pca.transform(turned).values, SERIES, atol=1e-9)
    assert pca.residuals(turned).dims == turned.dims
    assert_close(pca.transform(FIELD[5]).values, SERIES[5], atol=1e-9)
    members = pca.transform(FIELD.expand_dims(member=["a", "b"], axis=2))
    assert members.dims == ("time", "member", "component")
    assert_close(members.sel(member="b").values, SERIES, atol=1e-9)
    assert pca.inverse_transform(members.transpose()).dims[-2:] == ("lat", "lon")

    stream = model(FIELD).fit_batches([FIELD[:10], turned[:, 10:]])
    assert_close(stream.transform(FIELD).values, SERIES, atol=1e-8)
    own = model(turned).fit(turned)
    assert own.inverse_transform(own.transform(FIELD)).dims == turned.dims


def test_weights_by_name():
    field = FIELD.fillna(0)
    weights = xr.DataArray(np.arange(40) % 3, {"time": field.time})
    pca = PCA(3, sample_axes=("lat", "time")).fit(field, sample_weight=weights)
    assert_accurate(pca, field.values.reshape(240, 10), np.repeat(weights.values, 6))
    with pytest.raises(ValueError, match="'time' of sample_weight"):
        pca.fit(field, sample_weight=weights[::-1])


def test_without_named_axes_it_is_the_array_that_it_wraps():
    table = FIELD.fillna(0)[:, 0]
    assert type(PCA(2).fit_transform(table)) is np.ndarray
    assert type(PCA(2, sample_axes=0).fit_transform(FIELD.fillna(0))) is np.ndarray
    assert type(PCA(2).fit_transform(table.chunk(time=10))) is dask.array.Array


def test_zca_keeps_the_labels():
    pca = model(FIELD, 20, whiten="zca")
    white = pca.fit_transform(FIELD)
    assert white.coords.to_dataset().identical(FIELD.coords.to_dataset())
    xr.testing.assert_allclose(pca.inverse_transform(white), FIELD)


def test_a_grid_that_differs():
    pca, holed = model(FIELD).fit(FIELD), FIELD.copy()
    holed[3, 0, 1] = np.nan
    for given, message in [
        (FIELD.isel(lat=slice(None, None, -1)), "Coordinate 'lat'"),
        (FIELD.assign_coords(lon=FIELD.lon - 180), "Coordinate 'lon'"),
        (FIELD[:, :, :5], "Dimension 'lon' of X has length 5"),
        (FIELD.rename(lat="latitude"), "dimension 'lat'"),
        (holed, r"lat=-80.0, lon=36.0"),
    ]:
        with pytest.raises(ValueError, match=message):
            pca.transform(given)
    pca.transform(FIELD.assign_coords(lat=FIELD.lat.astype("f4")))
    for parameters, message in [
        ({"sample_axes": "day"}, "'day'"),
        ({"sample_axes": ("time", "time")}, "'time' more than once"),
        ({"feature_weight": FIELD.time.dt.day}, "dimension 'time'"),
        ({"feature_weight": abs(FIELD.lat[::-1])}, "'lat' of feature_weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(FIELD).set_params(**parameters).fit(FIELD)
    moved = FIELD.assign_coords(lon=FIELD.lon + 1)
    with pytest.raises(ValueError, match="Coordinate 'lon'"):
        model(FIELD).partial_fit(FIELD).merge(model(moved).partial_fit(moved))


def test_labels_are_saved():
    field = FIELD.assign_coords(
        name=("lon", list("abcdefghij")), day=("lat", pd.date_range("2001", periods=6))
    )
    pca = model(field).fit(field)
    pca.save(file := io.BytesIO())
    loaded = PCA.load(io.BytesIO(file.getvalue()))
    assert loaded.label(loaded.components_).identical(pca.label(pca.components_))
    assert loaded.transform(field).identical(pca.transform(field))
    assert_close(loaded.fit(field).components_, pca.components_, atol=1e-12)


def test_a_large_field_takes_under_twice_its_size():
    field = ocean(240, 90, 180, "f4")
    with allocating_less_than(field.nbytes):
        pca = model(field).fit(field)
    assert_close(pca.transform(field).values, expected(field)[1], atol=2e-4)


@pytest.mark.parametrize("stored", [False, True])
def test_channels_are_not_copied_whole(tmp_path, stored):
    rows = datasets.decaying(6 * 200 * 200, 16).astype("f4")
    X = np.ascontiguousarray(rows.reshape(6, 200, 200, 16).transpose(0, 3, 1, 2))
    with h5py.File(tmp_path / "images.h5", "w") as file:
        given = file.create_dataset("X", data=X) if stored else X
        with allocating_less_than(X.nbytes / 2):
            pca = PCA(2, sample_axes=(0, 2, 3))
            assert pca.fit_transform(given).shape == (6, 200, 200, 2)
    assert_accurate(pca, rows)


def test_summaries_and_plots_name_the_places():
    pca = model(FIELD, whiten="zca").fit(FIELD)
    lat, lon = np.unravel_index(np.nanargmax(MAPS[0]), (6, 10))
    assert f"lat={FIELD.lat.values[lat]}, lon={FIELD.lon.values[lon]}" in str(pca.summary())
    points = plot.scores(pca, FIELD).collections[0].get_offsets().data
    assert_close(points, SERIES[:, :2] / SERIES[:, :2].std(axis=0, ddof=1), atol=1e-8)


@pytest.mark.parametrize("kind", ["stacked", "calendar", "float32", "missing time"])
def test_results_align_with_any_kind_of_coordinate(kind):
    field = FIELD.fillna(0)
    days = xr.date_range("2000", periods=10, calendar="noleap", use_cftime=True)
    field = {
        "stacked": field.stack(place=("lat", "lon")),
        "calendar": field.assign_coords(lon=days),
        "float32": field.assign_coords(lon=field.lon / 7),
        "missing time": field.assign_coords(lag=("lat", np.array([1] * 5 + ["NaT"], "m8[s]"))),
    }[kind]
    pca = PCA(sample_axes="time").fit(field)
    xr.testing.assert_allclose(pca.inverse_transform(pca.transform(field)), field)
    if kind == "float32":
        field = field.assign_coords(lon=field.lon.astype("f4"))
    assert (field - pca.residuals(field)).shape == field.shape
    if kind == "stacked":
        assert pca.label(pca.mean_).unstack("place").dims == ("lat", "lon")


def test_labelled_weights_are_never_laid_on_by_position():
    square = FIELD.fillna(0)[:, :, :6]
    pca = PCA(2, sample_axes="time", feature_weight=abs(square.lat)).fit(square)
    by_number = PCA(2, sample_axes=0, feature_weight=abs(square.lat)).fit(square)
    weighted = (square * abs(square.lat) ** 0.5).values.reshape(40, 36)
    assert_close(by_number.explained_variance_, SVD(weighted).variances[:2], rtol=1e-9)
    pca.save(file := io.BytesIO())
    again = PCA.load(io.BytesIO(file.getvalue())).fit(square.transpose())
    assert_close(again.explained_variance_, pca.explained_variance_, rtol=1e-9)


def test_a_stream_adopts_the_first_coordinates_that_it_sees():
    field = FIELD.fillna(0)
    pca = PCA(2, sample_axes="time").fit_batches([field.drop_vars(["lat", "lon"]), field])
    with pytest.raises(ValueError, match="Coordinate 'lat'"):
        pca.partial_fit(field[:, ::-1])
    with pytest.raises(ValueError, match="dimension 'component'"):
        pca.transform(pca.label(pca.components_))
