"""Run by `nox -s wheel`, where only anypca and its dependencies are installed."""

import doctest
import re
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import anypca

assert "site-packages" in anypca.__file__
assert files("anypca").joinpath("py.typed").is_file()
assert not any(map(find_spec, ["scipy", "sklearn", "torch", "pandas", "matplotlib"]))

X = np.random.default_rng(0).normal(size=(200_000, 20)) * np.arange(1, 21)
pca = anypca.PCA(3).fit(X)
expected = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[:3]
np.testing.assert_allclose(pca.singular_values_, expected, rtol=1e-9)
pca.save("model.npz")
assert np.array_equal(anypca.PCA.load("model.npz").transform(X), pca.transform(X))
assert "PC3" in str(pca.summary())
assert "PC3" in pca._repr_html_()
assert anypca.analysis.cross_validate(pca, X[:1000]).best == 0

readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
example = re.search(r"```pycon\n(.*?)```", readme, re.DOTALL)[1]
results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(example, {}, "", "", 0))
assert results.failed == 0 < results.attempted

for extra, call in [
    ("stats", lambda: pca.outliers(X)),
    ("plot", lambda: anypca.plot.scree(pca)),
    ("progress", lambda: pca.fit_batches([X], progress=True)),
    ("torch", pca.as_torch_module),
    ("torch", lambda: import_module("anypca.distributed")),
]:
    said = ""
    try:
        call()
    except ModuleNotFoundError as error:
        said = str(error)
    assert f"[{extra}]" in said, (extra, said)
