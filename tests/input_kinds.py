"""Each kind of input, as a function of a float64 matrix and a scratch folder.

A new kind is one more line in `KINDS`, and `test_input_matrix.py` then checks it.
"""

import importlib.metadata
from functools import cache

import anndata
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import torch
import xarray as xr
import zarr
from scipy import sparse


def frame(X):
    return pd.DataFrame(X, columns=[f"c{i}" for i in range(X.shape[1])])


def vectors(X):
    return pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])


def memmap(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


def hdf5(X, folder):
    return h5py.File(folder / "X.h5", "w").create_dataset("X", data=X, chunks=(7, 3))


# anndata looks up scipy's version for each slab, which takes far longer than a tiny slab's read.
anndata._core.sparse_dataset.version = cache(importlib.metadata.version)


def backed(X, folder):
    anndata.AnnData(X).write_h5ad(folder / "X.h5ad")
    return anndata.io.sparse_dataset(h5py.File(folder / "X.h5ad")["X"])


def parquet(table, folder):
    pa.parquet.write_table(pa.table(table), folder / "X.parquet", row_group_size=17)
    return folder / "X.parquet"


def dataset(X):
    """Three variables, with two, one and no feature dimensions."""
    grid = X[:, :4].reshape(-1, 2, 2).transpose(1, 0, 2)
    variables = {"a": (("y", "row", "x"), grid), "b": (("row", "z"), X[:, 4:-1])}
    return xr.Dataset(variables | {"c": ("row", X[:, -1])})


KINDS = {
    "numpy": lambda X, _: X,
    "list": lambda X, _: X.tolist(),
    "masked": lambda X, _: np.ma.masked_equal(np.nan_to_num(X, nan=99), 99),
    "memmap": memmap,
    "torch": lambda X, _: torch.tensor(X),
    "csr": lambda X, _: sparse.csr_array(X),
    "csc": lambda X, _: sparse.csc_matrix(X),
    "torch coo": lambda X, _: torch.tensor(X).to_sparse(),
    "torch csr": lambda X, _: torch.tensor(X).to_sparse_csr(),
    "torch csc": lambda X, _: torch.tensor(X).to_sparse_csc(),
    "h5py": hdf5,
    "zarr": lambda X, _: zarr.array(X),
    "backed csr": lambda X, folder: backed(sparse.csr_matrix(X), folder),
    "backed csc": lambda X, folder: backed(sparse.csc_matrix(X), folder),
    "dask": lambda X, _: da.from_array(X, (X.shape[0] // 2 + 1, X.shape[1] // 3)),
    "sparse dask": lambda X, _: da.from_array(sparse.csr_matrix(X), (70, -1), asarray=False),
    "empty dask block": lambda X, _: da.from_array(X, ((5, 0, len(X) - 5), -1)),
    "dask frame": lambda X, _: dd.from_pandas(frame(X), npartitions=2),
    "pandas": lambda X, _: frame(X),
    "sparse pandas": lambda X, _: frame(X).astype(pd.SparseDtype(float, 0)),
    "polars": lambda X, _: pl.from_pandas(frame(X)),
    "arrow table": lambda X, _: pa.table(frame(X)),
    "arrow batch": lambda X, _: pa.RecordBatch.from_pandas(frame(X)),
    "lazy frame": lambda X, folder: pl.scan_parquet(parquet(frame(X), folder)),
    "arrow dataset": lambda X, folder: pa.dataset.dataset(parquet(frame(X), folder)),
    "arrow scanner": lambda X, _: pa.dataset.dataset(pa.table(frame(X))).scanner(),
    "series of arrays": lambda X, _: pd.Series(list(X)),
    "arrow lists": lambda X, _: pa.chunked_array([X[:3].tolist(), X[3:].tolist()]),
    "polars array": lambda X, _: pl.Series(X),
    "polars list": lambda X, _: pl.Series(X.tolist()),
    "table with vectors": lambda X, _: pa.table({"a": X[:, 0], "b": vectors(X[:, 1:])}),
    "lazy vectors": lambda X, folder: pl.scan_parquet(parquet({"a": X.tolist()}, folder)),
    "data array": lambda X, _: xr.DataArray(X, dims=("row", "x")),
    "named data array": lambda X, _: xr.DataArray(X, dims=("row", "x")),
    "named dask": lambda X, _: xr.DataArray(X, dims=("row", "x")).chunk(row=70, x=5),
    "named dataset": lambda X, _: dataset(X),
    "named dask dataset": lambda X, _: dataset(X).chunk(row=70),
}


def as_matrix(result):
    """Any result in numpy, with a Dataset's variables side by side."""
    if isinstance(result, xr.Dataset):
        arrays = [x.transpose("row", ...).values for x in result.values()]
        return np.hstack([x.reshape(len(x), -1) for x in arrays])
    return np.asarray(result)
