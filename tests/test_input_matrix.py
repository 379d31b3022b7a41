"""Every kind of input, with every option, through every method."""

import itertools
import re
from functools import cache
from pathlib import Path

import anndata
import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats

from anypca import PCA
from anypca._sources import files, opening, slabs, unsupported
from conformance import datasets
from conformance.oracle import SVD, signed

from .input_kinds import KINDS, as_matrix

K, SHAPES = 2, {"tall": (120, 9), "wide": (14, 40)}
OPTIONS = {
    "plain": [],
    "scale": ["scale"],
    "weights": ["sample_weight", "feature_weight"],
    "skip": ["skip"],
    "impute": ["impute"],
    "transposed": ["transposed"],
    "all with skip": ["scale", "sample_weight", "feature_weight", "skip", "transposed"],
    "all with impute": ["scale", "sample_weight", "feature_weight", "impute", "transposed"],
}


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that these small tables are read in several parts, as large ones are."""
    for module in (slabs, opening):
        monkeypatch.setattr(module, "MAX_COPIED_WHOLE", 0)
    monkeypatch.setattr(slabs, "FILE_SLAB_BYTES", 2000)
    monkeypatch.setattr(files, "MIN_BATCH_VALUES", 0)
    monkeypatch.setattr(slabs, "MAX_SLAB_BYTES", 3000)
    monkeypatch.setattr(files, "MIN_BATCH_ROWS", 32)
    with dask.config.set(scheduler="synchronous"):
        yield


@cache
def problem(shape, option):
    """The matrix, the parameters and the rows' weights."""
    (n, d), chosen = SHAPES[shape], OPTIONS[option]
    X = datasets.planted(n, d, K, 0.3) + 1
    X[abs(X) < 0.2] = 0
    parameters = {"scale": "scale" in chosen}
    if "feature_weight" in chosen:
        parameters["feature_weight"] = np.r_[1, 0, 0, 0, np.linspace(0.5, 2, d - 4)]
    for missing in {"skip", "impute"} & set(chosen):
        X = datasets.with_holes(X, 0.1 * (missing == "impute"))
        X[:, 5], X[4], parameters["missing"] = np.nan, np.nan, missing
    return X, parameters, np.arange(n) % 3 if "sample_weight" in chosen else None


@cache
def expected(shape, option):
    X, parameters, weights = problem(shape, option)
    if parameters.get("missing") == "impute":
        # EM has no closed form. The conformance suite holds its numpy fit to the truth.
        pca = PCA(K, **parameters).fit(X, sample_weight=weights)
        return results(pca, X, pca.transform(X))

    rows, feature_weight = ~np.isnan(X).all(axis=1), parameters.get("feature_weight", 1)
    kept = ~np.isnan(X[0]) & (feature_weight > 0)
    weights = None if weights is None else weights[rows]
    plain = SVD(X[rows][:, kept], weights, scale=parameters["scale"])
    scale = plain.scale / np.sqrt(np.broadcast_to(feature_weight, kept.shape)[kept])
    Z = (X[:, kept] - plain.mean) / scale
    svd = SVD(Z[rows], weights)
    V, variances = signed(svd.axes[:K]), svd.variances[:K]
    scores, noise = Z @ V.T, svd.variances[K:].sum() / (kept.sum() - K)
    covariance = V.T * (variances - noise) @ V + noise * np.eye(kept.sum())

    def all_features(values):
        whole = np.full(X.shape, np.nan)
        whole[:, kept] = values
        return whole

    gaussian = stats.multivariate_normal(cov=covariance)
    return {
        "variances": variances,
        "transform": scores,
        "inverse_transform": all_features(scores @ V * scale + plain.mean),
        "residuals": all_features((Z - scores @ V) * scale),
        "impute": np.where(np.isnan(X), all_features(plain.mean), X),
        "hotelling_t2": np.sum(scores**2 / variances, axis=1),
        "q_residuals": np.sum((Z - scores @ V) ** 2, axis=1),
        "score_samples": gaussian.logpdf(Z) - np.log(scale).sum(),
    }


def results(pca, X, scores):
    methods = ["residuals", "impute", "hotelling_t2", "q_residuals", "score_samples"]
    found = {name: getattr(pca, name)(X) for name in [*methods, "transform"]}
    return found | {
        "variances": pca.explained_variance_,
        "inverse_transform": pca.inverse_transform(scores),
    }


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_that_of_the_dense_matrix(tmp_path, kind, shape, option):
    X, parameters, weights = problem(shape, option)
    # Variables have no order of axes to turn, and some of them are turned anyway.
    transposed = "transposed" in OPTIONS[option] and not re.match("named.*dataset", kind)
    given = KINDS[kind](np.ascontiguousarray(X.T) if transposed else X, tmp_path)
    names, numbers = ("row", "x"), (None, 1)
    axes = (names if kind.startswith("named") else numbers)[transposed]
    pca = PCA(K, sample_axes=axes, **parameters)

    found = results(pca, given, pca.fit_transform(given, sample_weight=weights))
    if parameters.get("missing") != "impute":
        stream = PCA(**pca.get_params()).partial_fit(given, sample_weight=weights)
        assert_same(stream.explained_variance_, expected(shape, option)["variances"])
    for name, result in found.items():
        in_layout = name in ("inverse_transform", "residuals", "impute")
        result = as_matrix(result)
        assert_same(
            result.T if in_layout and transposed else result, expected(shape, option)[name], name
        )


def assert_same(found, wanted, name=""):
    np.testing.assert_allclose(as_matrix(found), wanted, 1e-7, 1e-7, err_msg=name)


STACKS = {
    "numpy": lambda X, _: X,
    "h5py": lambda X, folder: h5py.File(folder / "X.h5", "w").create_dataset("X", data=X),
    "dask": lambda X, _: da.from_array(X, (1, 2, 25, 3)),
    "named": lambda X, _: xr.DataArray(X, dims=("level", "y", "row", "x")).chunk(row=25),
    "named dataset": lambda X, _: xr.Dataset({"a": (("level", "y", "row", "x"), X)}),
}


@pytest.mark.parametrize("missing", ["raise", "impute"])
@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_equals_a_loop(tmp_path, kind, missing):
    X = datasets.planted(240, 5, K, 0.3).reshape(2, 2, 60, 5)
    X, weights = datasets.with_holes(X, 0.05 * (missing == "impute")), np.arange(60) % 3
    axes = "row" if kind.startswith("named") else 2
    pca = PCA(K, batched=True, sample_axes=axes, missing=missing)
    given = STACKS[kind](X, tmp_path)
    scores = pca.fit_transform(given, sample_weight=weights)
    rebuilt = pca.inverse_transform(scores)
    rebuilt = rebuilt["a"] if "dataset" in kind else rebuilt
    for index in itertools.product(range(2), range(2)):
        one = PCA(K, missing=missing)
        own = one.fit_transform(X[index], sample_weight=weights)
        assert_same(np.asarray(scores)[index], own)
        assert_same(np.asarray(rebuilt)[index], one.inverse_transform(own))


X = datasets.planted(120, 6, K, 0.3)
T, LAZY = torch.tensor(X), da.from_array(X, 50)
NESTED = [T[:50], T[50:]]


def filled():
    return PCA(K, missing="impute").fit(T).impute(T)


def nested():
    return torch.nested.nested_tensor(NESTED, layout=torch.jagged)


# These are checked where there are several processes or devices.
SEVERAL_DEVICES = {
    "PLACEMENT",
    "GRAM_ON_SHARDS",
    "ALL_ROWS_OF_RANKS",
    "STACK_ON_RANKS",
    "SEVERAL_HOSTS",
}

# For each entry of the table: a call that meets it, and one that follows its advice.
ADVICE = {
    "IMPUTING_STREAM": (
        lambda: PCA(K, missing="impute").partial_fit(X),
        lambda: PCA(K, missing="impute").fit(LAZY),
    ),
    "GRAM_STREAM": (
        lambda: PCA(K, svd_solver="gram_eigh").partial_fit(X),
        lambda: PCA(K, svd_solver="auto").partial_fit(X),
    ),
    "BATCHED_STREAM": (
        lambda: PCA(K, batched=True).partial_fit(X[None]),
        lambda: PCA(K).partial_fit(X[None][0]),
    ),
    "DIFFERENTIABLE_STREAM": (
        lambda: PCA(K, differentiable=True).fit_batches(NESTED),
        lambda: PCA(K, differentiable=True).fit(torch.cat(NESTED)),
    ),
    "DIFFERENTIABLE_STORAGE": (
        lambda: PCA(K, differentiable=True).fit(LAZY),
        lambda: PCA(K, differentiable=True).fit(torch.tensor(LAZY.compute())),
    ),
    "DIFFERENTIABLE_IMPUTING": (
        lambda: PCA(K, differentiable=True, missing="impute").fit(T),
        lambda: PCA(K, differentiable=True).fit(filled()),
    ),
    "BATCHED_RULE": (
        lambda: PCA(0.9, batched=True).fit(X[None]),
        lambda: PCA(K, batched=True).fit(X[None]),
    ),
    "DATASET_WITHOUT_NAMES": (
        lambda: PCA(K).fit(KINDS["named dataset"](X, None)),
        lambda: PCA(K, sample_axes="row").fit(KINDS["named dataset"](X, None)),
    ),
    "ANNDATA": (lambda: PCA(K).fit(anndata.AnnData(X)), lambda: PCA(K).fit(anndata.AnnData(X).X)),
    "NESTED_TENSOR": (
        lambda: PCA(K).fit(nested()),
        lambda: PCA(K).fit(torch.cat(nested().unbind())),
    ),
    "ITERATOR": (
        lambda: PCA(K).fit(KINDS["arrow table"](X, None).to_reader(50)),
        lambda: PCA(K).fit_batches(KINDS["arrow table"](X, None).to_reader(50)),
    ),
}
TABLE = {
    name: case
    for name, case in vars(unsupported).items()
    if isinstance(case, unsupported.Unsupported)
}


@pytest.mark.parametrize("name", sorted(TABLE.keys() - SEVERAL_DEVICES))
def test_what_cannot_work_gives_advice_that_does(name):
    (refused, advised), error = ADVICE[name], TABLE[name].error()
    with pytest.raises(type(error), match=re.escape(str(error))):
        refused()
    assert_same(advised().explained_variance_.ravel(), SVD(X).variances[:K])


def test_the_manual_shows_that_table():
    rows = [f"| {x.case} {x.reason} | {x.advice} |\n" for x in TABLE.values()]
    page = (Path(__file__).parents[1] / "docs" / "inputs.md").read_text("utf-8")
    table = "| This | Instead |\n| --- | --- |\n" + "".join(rows)
    assert table in page, f"docs/inputs.md should hold:\n{table}"


# The kinds that stand for each row of the manual's table, and its columns' parameters.
KINDS_OF_ROW = {
    "A dense array in memory": ["torch"],
    "A data frame in memory": ["pandas"],
    "A lazy frame": ["lazy frame"],
    "A sparse matrix, in memory or backed": ["csr", "backed csr"],
    "An h5py, zarr or netCDF array": ["h5py"],
    "A Dask array": ["dask"],
    "xarray data": ["data array"],
    "Batches, through `partial_fit`": ["torch"],
}
COLUMNS = [
    {"missing": "impute"},
    {"sample_axes": 0},
    {"batched": True},
    {"differentiable": True},
    {"svd_solver": "gram_eigh"},
]


@pytest.mark.parametrize("row", KINDS_OF_ROW)
def test_the_manuals_table_of_options_is_true(tmp_path, row):
    page = (Path(__file__).parents[1] / "docs" / "inputs.md").read_text("utf-8")
    answers = re.search(rf"^\| {re.escape(row)} \| (.*) \|$", page, re.M)[1].split(" | ")
    for kind in KINDS_OF_ROW[row]:
        given = KINDS[kind](X, tmp_path)
        for answer, parameters in zip(answers, COLUMNS, strict=True):
            pca = PCA(K, **parameters)
            fit = pca.partial_fit if "partial_fit" in row else pca.fit
            if answer == "no":
                with pytest.raises((TypeError, ValueError), match=next(iter(parameters))):
                    fit(given)
            else:
                found = np.asarray(fit(given).explained_variance_)
                np.testing.assert_allclose(found, SVD(X).variances[:K], rtol=1e-7)
