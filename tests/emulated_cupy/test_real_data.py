"""Real data on CuPy arrays, beside numpy."""

import runpy
import sys
from pathlib import Path

import cupy as cp
import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import load_breast_cancer, load_digits

from anypca import PCA
from conformance.library import Library
from conformance.oracle import SVD, assert_accurate, assert_close, slack

EXAMPLE = Path(__file__).parents[2] / "docs/examples/pca_iris.py"


def test_the_iris_example_prints_what_it_does_on_numpy(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    printed = []
    for backend in ("numpy", "cupy"):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--backend", backend])
        scores = runpy.run_path(str(EXAMPLE))["scores"]
        printed.append(capsys.readouterr().out)
    assert isinstance(scores, cp.ndarray)
    assert printed[0] == printed[1]
    assert "92.46% + 5.31% unscaled" in printed[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
def test_a_fit_keeps_the_promise_and_agrees_with_numpy(load, dtype):
    lib, X = Library("cupy", "1"), load().data.astype(dtype)
    pca = PCA(0.9, scale=True)
    scores = lib.host(pca.fit_transform(lib.array(X)))
    assert_accurate(pca, X, lib=lib)
    expected = PCA(0.9, scale=True).fit_transform(X)
    assert_close(scores, expected, atol=slack(dtype) * abs(expected).max())


def test_the_single_cell_recipe():
    page = (EXAMPLE.parents[1] / "single_cell.md").read_text(encoding="utf-8")
    logs = np.log1p(np.random.default_rng(0).poisson(0.5 / np.arange(1, 61), (300, 60)), dtype="f4")
    variables = {"PCA": PCA, "logs": csr_array(logs)}
    exec(page.split("```py\n")[1].split("```")[0], variables)
    expected = SVD(logs, scale=True).variances[:50]
    assert_close(variables["scores"].var(axis=0, ddof=1), expected, rtol=1e-4)
