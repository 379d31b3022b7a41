"""Memmaps, h5py and zarr."""

import h5py
import numpy as np
import pytest
import zarr

from anypca import PCA
from conformance import datasets
from conformance.oracle import SVD, assert_accurate, assert_close

from .counting import CountingDataset, allocating_less_than, counting_zarr


@pytest.fixture(params=["memmap", "h5py", "zarr"])
def store(request, tmp_path):
    """A function that puts an array in a file and opens that read-only."""
    path = tmp_path / "data"

    def put(X):
        if request.param == "memmap":
            X.tofile(path)
            return np.memmap(path, X.dtype, "r", shape=X.shape)
        if request.param == "zarr":
            zarr.create_array(path, data=X, chunks=(3000, min(X.shape[1], 1000)))
            return zarr.open_array(path, mode="r")
        with h5py.File(path, "w") as file:
            file["X"] = X
        file = h5py.File(path)
        request.addfinalizer(file.close)
        return file["X"]

    return put


@pytest.fixture
def h5(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        yield lambda X, chunks=None: CountingDataset(
            file.create_dataset("X", data=X, chunks=chunks)
        )


@pytest.fixture(scope="module")
def tall():
    X = datasets.decaying(400_000, 16).astype(np.float32)
    X[:, 0] += np.linspace(0, 3, len(X), dtype=np.float32)
    return X


def test_a_file_is_never_held_whole(store, tall):
    stored = store(tall)
    with allocating_less_than(tall.nbytes / 2):
        pca = PCA(3).fit(stored)
        scores = pca.transform(stored)
    assert_accurate(pca, tall)
    assert type(scores) is np.ndarray
    assert_close(scores, pca.transform(tall), atol=1e-5)


def test_an_h5py_dataset_is_read_in_blocks_and_once(h5, tall):
    stored = h5(tall)
    pca = PCA(3).fit(stored)
    assert tall.size <= sum(stored.sizes) < 1.01 * tall.size
    pca.transform(stored)
    assert max(stored.sizes) < tall.size / 10


def test_each_chunk_of_a_tall_zarr_array_is_fetched_once(tall):
    stored, fetches = counting_zarr(tall, (4000, 16))
    PCA(3).fit(stored)
    assert list(fetches.values()) == [1] * 100


@pytest.fixture(scope="module")
def wide():
    """Small integers, and their three largest variances."""
    X = np.random.default_rng(0).integers(-3, 4, (200, 60_000), np.int8)
    X[:3] *= np.array([[8], [4], [2]], np.int8)
    centred = X - X.mean(axis=0)
    return X, np.linalg.eigvalsh(centred @ centred.T)[:-4:-1] / 199


@pytest.mark.parametrize("kind", ["zarr", "h5py"])
@pytest.mark.parametrize(("chunks", "most"), [((200, 5000), 4), ((20, 60_000), 12)])
def test_a_wide_file_is_read_along_its_chunks(h5, wide, kind, chunks, most):
    X, variances = wide
    if kind == "zarr":
        stored, fetches = counting_zarr(X, chunks)
    else:
        stored = h5(X, chunks)
        fetches = stored.fetches
    with allocating_less_than(8 * X.size):  # a float64 copy would need few fetches too
        pca = PCA(3).fit(stored)
    assert_close(pca.explained_variance_, variances, rtol=2e-9)
    assert len(fetches) == X.size // np.prod(chunks)
    assert max(fetches.values()) <= most


@pytest.mark.parametrize("shape", [(30_000, 20), (60, 9000), (700, 600)])
@pytest.mark.parametrize("kind", ["graded", "tiny units", "integers", "big-endian"])
def test_files_meet_the_accuracy(store, shape, kind):
    X = datasets.spread(*shape, np.geomspace(1, 1e-8, 20), mean=1)
    X = {"tiny units": X * 1e-200, "integers": np.round(X * 1e4)}.get(kind, X)
    stored = store(X.astype({"integers": "i4", "big-endian": ">f8"}.get(kind, "f8")))
    weights = np.where(np.arange(len(X)) < len(X) // 3, 0, 1 + np.arange(len(X)) % 3)
    for k, solver in [(18, "auto"), (2, "krylov")]:
        pca = PCA(k, svd_solver=solver).fit(stored, sample_weight=weights)
        assert_accurate(pca, X, weights)


def test_nan_in_a_file_names_its_column(store):
    X = datasets.noise(30_000, 20)
    X[-1, 7] = np.nan
    with pytest.raises(ValueError, match="column 7"):
        PCA().fit(store(X))


def test_transform_maps_the_leading_axes_of_a_file(tmp_path):
    X = datasets.noise(3, 50, 8)
    pca = PCA(2).fit(X[0])
    with h5py.File(tmp_path / "data.h5", "w") as file:
        scores = pca.transform(file.create_dataset("X", data=X))
    assert_close(scores, pca.transform(X), atol=1e-12)


def test_imputing_from_a_file_takes_under_twice_its_size(store):
    complete = datasets.planted(30_000, 100, 3, 0.5).astype(np.float32)
    stored = store(datasets.with_holes(complete, 0.1))
    with allocating_less_than(2 * complete.nbytes):
        pca = PCA(3, missing="impute").fit(stored)
    assert_close(pca.explained_variance_, SVD(complete).variances[:3], rtol=0.01)
    assert_close(pca.noise_variance_, 0.25, rtol=0.01)


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
@pytest.mark.parametrize("packed", [False, True])
def test_a_masked_cell_of_a_netcdf_variable_is_not_data(tmp_path, packed):
    import netCDF4

    with netCDF4.Dataset(tmp_path / "field.nc", "w") as file:
        file.createDimension("time", 200)
        file.createDimension("place", 5)
        kind = "i2" if packed else "f4"
        variable = file.createVariable("X", kind, ("time", "place"), fill_value=-9999)
        if packed:
            variable.scale_factor = np.float32(0.001)
        variable[:] = datasets.noise(200, 5)
        assert_accurate(PCA(2).fit(variable), np.asarray(variable[:]))
        variable[7, 3] = np.ma.masked
        for given in (variable, [variable[i] for i in range(200)]):
            with pytest.raises(ValueError, match="masked"):
                PCA(2).fit(given)
        found = PCA(2, missing="impute").fit_transform(variable)
        expected = PCA(2, missing="impute").fit_transform(variable[:].filled(np.nan))
    assert_close(found, expected, atol=1e-6)


def test_a_zarr_array_with_uneven_chunks():
    if not hasattr(zarr.Array, "read_chunk_sizes"):
        pytest.skip("uneven chunks came with zarr 3.2, which needs Python 3.12")
    X = datasets.decaying(100, 6)
    with zarr.config.set({"array.rectilinear_chunks": True}):
        assert_accurate(PCA().fit(zarr.create_array({}, data=X, chunks=[[10, 60, 30], [2, 4]])), X)
