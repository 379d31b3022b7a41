"""The rules that keep it one implementation, and light to embed."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anypca

SOURCE = Path(anypca.__file__).parent
LAYERS = ["_platform", "_solve", "_statistics", "_sources", "_labels", "_model", "_interop"]


@pytest.mark.parametrize("path", sorted(SOURCE.glob("_solve/**/*.py")), ids=lambda p: p.name)
def test_the_core_names_no_array_library(path):
    names = r"numpy|\bnp\b|torch|cupy|jax|dask|scipy|array_api"
    assert not re.findall(names, path.read_text(encoding="utf-8").lower())


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    imported = {
        node.module.split(".")[0]
        for path in SOURCE.glob(f"{layer}/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.level == len(path.relative_to(SOURCE).parts)
    }
    assert imported <= set(LAYERS[: LAYERS.index(layer)])


def test_importing_and_fitting_load_no_framework():
    program = "import anypca, sys; anypca.PCA().fit_transform([[1, 2], [3, 5]]); "
    output = subprocess.check_output([sys.executable, "-c", program + "print(*sys.modules)"])
    heavy = "torch jax cupy scipy sklearn pandas polars narwhals matplotlib dask tqdm"
    assert not set(heavy.split()) & set(output.decode().split())


USER_PROGRAM = """
from pathlib import Path
from typing import Any, assert_type

import jax
import numpy as np
import torch
from numpy.typing import NDArray

from anypca import PCA, NotFittedError, Summary, plot


def use(x: NDArray[np.float32], t: torch.Tensor, j: jax.Array) -> None:
    pca = PCA(2, whiten=True).fit(x).partial_fit(x).fit_batches([x], progress=False)
    assert_type(pca.transform(x), NDArray[np.floating[Any]])
    assert_type(pca.transform(x.astype(np.uint8)), NDArray[np.floating[Any]])
    assert_type(pca.fit_transform(t), torch.Tensor)
    assert_type(pca.inverse_transform(j), jax.Array)
    assert_type(pca.merge(pca).truncate(1).to(torch, device="cpu"), PCA)
    assert_type(PCA.load(Path("model.npz")).set_output(transform="pandas"), PCA)
    assert_type(pca.score(x), float)
    assert_type(pca.n_components_, int)
    assert_type(pca.summary(), Summary)
    PCA(np.argmax(x) + 1).truncate(np.argmax(x))
    plot.scree(pca).set_title(pca.solver_)
    print(pca.transform([[1.0, 2.0]]).shape, pca.components_.shape, NotFittedError)

    # Strict mode reports an ignore comment that silences nothing.
    PCA(svd_solver="randomised")  # type: ignore[arg-type]
    PCA("MLE")  # type: ignore[arg-type]
    PCA(missing="drop")  # type: ignore[arg-type]
    pca.set_output(transform="numpy")  # type: ignore[arg-type]
"""


def test_a_users_file_passes_strict_mypy(tmp_path):
    (tmp_path / "user.py").write_text(USER_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("module", [anypca.analysis, anypca.plot])
def test_each_public_function_enters_its_device(module):
    functions = [getattr(module, name) for name in module.__all__ if name.islower()]
    assert {function.__code__.co_name for function in functions} == {"entered"}
