"""Other libraries' types, against what each library makes of its own."""

from itertools import permutations

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
import xarray as xr

from anypca import PCA
from anypca import functional as F
from anypca._platform import backend
from conformance import datasets
from conformance.library import Library
from conformance.oracle import SVD, assert_accurate, assert_close, signed

X = datasets.decaying(60, 24)
FRAME = pd.DataFrame(X[:, :4], columns=list("abcd"))


@pytest.mark.parametrize("order", [None, *permutations(range(3))])
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 2, 6)])
def test_arrow_tensors_in_any_order_of_axes(shape, order):
    kind = pa.fixed_shape_tensor(pa.float64(), shape, permutation=order and list(order))
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(X.ravel(), 24))[
        5:
    ]
    expected = column.to_numpy_ndarray()
    if order in [(1, 2, 0), (2, 0, 1)]:  # pyarrow 27 repeats some entries, so follow its format.
        expected = X[5:].reshape(-1, *shape).transpose(0, *np.add(order, 1))
    assert_accurate(PCA(3).fit(column), expected.reshape(-1, 24))


@pytest.mark.parametrize("shape", [(4, 6), (2, 3, 4)])
@pytest.mark.parametrize(
    "form", [lambda x: x, pl.Series.to_arrow, lambda x: x.to_frame().lazy()], ids=range(3)
)
def test_arrays_with_several_axes_in_a_column(shape, form):
    column = pl.Series("image", X.reshape(-1, *shape))
    assert_accurate(PCA(3).fit(form(column)), column.to_numpy().reshape(60, -1))
    assert_accurate(PCA(3, missing="skip").fit(form(column.extend_constant(None, 1))), X)


@pytest.mark.parametrize("read", [pl.read_parquet, pl.scan_parquet, ds.dataset, pq.read_table])
def test_the_index_that_dask_has_stored_is_no_feature(tmp_path, read):
    dd.from_pandas(FRAME.set_axis(np.arange(60) ** 2), npartitions=2).to_parquet(tmp_path)
    pca = PCA(3).fit(read(tmp_path))
    assert list(pca.feature_names_in_) == list("abcd")
    assert_accurate(pca, X[:, :4])


def as_data_array(row):
    return xr.DataArray(row.to_numpy(), {"x": row.index.to_list()})


@pytest.mark.parametrize("form", [lambda x: x, as_data_array])
@pytest.mark.parametrize("container", [list, tuple])
def test_the_labels_of_rows_in_a_list_are_checked(form, container):
    rows = [row for _, row in FRAME.iterrows()]
    same, turned = container(map(form, rows)), container(form(row[::-1]) for row in rows)
    assert_accurate(pca := PCA(3).fit(same), X[:, :4])
    assert_close(PCA(3).fit(FRAME).transform(same), pca.transform(X[:, :4]), atol=1e-12)
    for call in (PCA(3).fit, PCA(3).partial_fit, PCA(3).fit(X[:, :4]).transform):
        with pytest.raises(ValueError, match="Item 7 of X"):
            call(same[:7] + turned[7:])
    for model in (pca, PCA(3).fit(FRAME)):
        with pytest.raises(ValueError, match="another order"):
            model.transform(turned)


def test_the_labels_of_frames_in_a_list_and_of_rows_in_a_column_are_checked():
    with pytest.raises(ValueError, match="Item 1 of X"):
        PCA(2, batched=True).fit([FRAME, FRAME.iloc[:, ::-1]])
    with pytest.raises(ValueError, match="Item 2 of X"):
        PCA(2).fit(pd.Series([FRAME.iloc[0], FRAME.iloc[1], FRAME.iloc[2, ::-1]]))
    assert not hasattr(PCA(2).fit(list(map(pd.Series, X))), "feature_names_in_")


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64])
def test_a_masked_tensor_has_the_precision_of_its_values(dtype):
    rows = torch.asarray(np.round(10 * X) + 1e9).to(dtype)
    masked = torch.masked.masked_tensor(rows, torch.ones_like(rows, dtype=torch.bool))
    assert_accurate(PCA(3).fit(masked), rows.double().numpy())


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("by_column", [False, True])
def test_a_quantized_tensor_is_its_values(by_column):
    rows, steps = torch.asarray(X - 5).float(), torch.linspace(0.01, 0.02, 24)
    if by_column:
        rows = torch.quantize_per_channel(rows, steps, torch.zeros(24), 1, torch.qint8)
    else:
        rows = torch.quantize_per_tensor(rows, 0.01, 128, torch.quint8)
    assert_accurate(pca := PCA(3).fit(rows), rows.dequantize().numpy())
    assert torch.equal(pca.transform(rows), pca.transform(rows.dequantize()))
    with pytest.raises(TypeError, match="Convert it"):
        F.fit(rows)


def test_an_arrow_dataset_keeps_its_checksums(tmp_path):
    path = tmp_path / "rows.parquet"
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    pq.write_table(pa.table(FRAME), path, **options)
    checked = ds.ParquetFileFormat(page_checksum_verification=True)
    assert_accurate(PCA(3).fit(ds.dataset(path, format=checked)), X[:, :4])
    path.write_bytes(path.read_bytes().replace(X[9:11, 0].tobytes(), X[:2, 0].tobytes()))
    with pytest.raises(OSError, match="checksum"):
        PCA(3).fit(ds.dataset(path, format=checked))
    assert checked.default_fragment_scan_options.pre_buffer


def test_an_encrypted_arrow_dataset(tmp_path):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, _):
            return key.hex()

        def unwrap_key(self, text, _):
            return bytes.fromhex(text)

    keys = encryption.CryptoFactory(lambda _: Keys()), encryption.KmsConnectionConfig()
    how = encryption.EncryptionConfiguration("footer", column_keys={"own": ["a"]})
    written = ds.ParquetFileFormat().make_write_options(
        encryption_config=ds.ParquetEncryptionConfig(*keys, how)
    )
    ds.write_dataset(pa.table(FRAME), tmp_path, format="parquet", file_options=written)
    reading = ds.ParquetDecryptionConfig(*keys, encryption.DecryptionConfiguration())
    options = ds.ParquetFragmentScanOptions(decryption_config=reading)
    given = ds.dataset(tmp_path, format=ds.ParquetFileFormat(default_fragment_scan_options=options))
    assert_accurate(PCA(3).fit(given), X[:, :4])


SPARSE = (X * (X > 5.05)).astype(np.float32)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("place", ["without float64", "beside another default device"])
def test_a_sparse_tensor_on_an_unusual_device(monkeypatch, how, layout, place):
    rows, lib = torch.asarray(SPARSE).to_sparse(layout=layout), Library("torch", "cpu")
    if place == "without float64":
        monkeypatch.setattr(backend, "_by_place", {})
        monkeypatch.setattr(backend, "_torch_has_float64", lambda _: False)
    with torch.device("cpu" if place == "without float64" else "meta"):
        pca = getattr(PCA(3, scale=True), how)(rows, sample_weight=np.ones(60))
        scores, flags = pca.transform(rows), pca.outliers(rows)
        imputed = PCA(3, missing="impute").fit(rows).explained_variance_
    svd = assert_accurate(pca, SPARSE, lib=lib)
    assert_close(scores.numpy(), svd.standardised @ signed(svd.axes[:3]).T, atol=1e-3)
    assert_close(imputed.numpy(), SVD(SPARSE).variances[:3], rtol=1e-4)
    assert flags.sum() < 6
