"""Run the examples, the docstrings and every Python block of the manual."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import anypca
from conformance import datasets
from conformance.oracle import SVD, assert_close

from .processes import on_ranks

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "docs" / "examples"
BACKENDS = ["numpy", "torch", "jax.numpy", "array_api_strict"]
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        variables = runpy.run_path(str(EXAMPLES / name))
        return variables, capsys.readouterr().out

    return run_example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page(page):
    """Blocks share one namespace, and `pycon` blocks must print what they show."""
    variables, runner = ({}, doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE))
    for kind, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if kind == "python":
            exec(code, variables)
        else:
            block = doctest.DocTestParser().get_doctest(code, {}, page.name, None, 0)
            block.globs = variables
            assert runner.run(block, clear_globs=False).failed == 0


def test_each_excerpt_is_from_an_example_that_is_run():
    """The one that needs CuPy is run on its emulator."""
    examples = [x.read_text(encoding="utf-8") for x in EXAMPLES.glob("*.py")]
    pages = "".join(x.read_text(encoding="utf-8") for x in ROOT.glob("docs/*.md"))
    excerpts = re.findall(r"^```py\n(.*?)^```", pages, re.MULTILINE | re.DOTALL)
    assert len(excerpts) > 5
    assert "literalinclude" not in pages, "Markdown would show no code"
    for code in excerpts:
        assert "cupyx" in code or any(code in example for example in examples), code


SOURCE = Path(anypca.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert failed == 0 < attempted


@pytest.mark.parametrize("backend", BACKENDS)
def test_iris(run, backend):
    _, printed = run("pca_iris.py", "--backend", backend.removesuffix(".numpy"))
    assert "92.46% + 5.31% unscaled, 95.8% scaled" in printed
    assert printed in (ROOT / "docs" / "quickstart.md").read_text(encoding="utf-8")
    assert Path("iris.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("backend", BACKENDS)
def test_whitening_embeddings(run, backend):
    xp, loud = importlib.import_module(backend), np.r_[[30] * 3, np.zeros(29)]
    meaning = datasets.noise(300, 32)
    corpus, queries = (
        (meaning + loud * datasets.noise(300, 32, seed=seed)).astype("f4") for seed in (1, 2)
    )
    example = run("whiten_embeddings.py")[0]
    nearest = jax.jit(example["nearest"]) if backend == "jax.numpy" else example["nearest"]
    found = nearest(example["build"](xp.asarray(corpus), 32), xp.asarray(queries))
    assert type(found) is type(xp.asarray(corpus))
    assert np.mean(np.from_dlpack(found) == np.arange(300)) > 0.95
    assert np.mean((queries @ corpus.T).argmax(axis=1) == np.arange(300)) < 0.1


def test_attention_heads(run):
    variables, printed = run("attention_heads.py")
    assert printed.count("Head") == 4
    batches = variables["batches"]
    keys = variables["keys_of"](batches).detach().numpy()
    weights = (batches != 0).numpy() * 0.9 ** np.arange(19, -1, -1)[:, None, None]
    expected = [SVD(each, weights.ravel()).variances[:4] for each in keys]
    assert_close(variables["model"].explained_variance.numpy(), np.array(expected), rtol=1e-5)


def test_training_with_projected_gradients(run):
    variables, _ = run("projected_gradients.py")
    assert variables["losses"][-1] < variables["losses"][0] / 3
    layer = variables["layers"][0]
    best = SVD(layer.weight.grad.numpy(), center=False).variances[:8].sum()
    assert 0.95 * best < variables["bases"][layer].explained_variance.sum() < 1.001 * best


def test_serving_activations(run):
    variables, printed = run("serve_activations.py")
    assert printed.startswith("ndarray of shape (5, 16)")
    assert variables["gap"] < 1e-4


def test_wine_figures(run, tmp_path):
    run("wine.py", ".")
    drawn = {path.name for path in tmp_path.iterdir()}
    assert drawn == {path.name for path in ROOT.glob("docs/figures/wine_*")}


def test_the_distributed_example_resumes_and_counts_each_token_once(run, tmp_path):
    command = [sys.executable, EXAMPLES / "torch_distributed.py", "--steps"]
    for steps in ("8", "20"):
        printed = on_ranks(2, [*command, steps], tmp_path / f"meet {steps}")
    assert "Resuming at step 8" in printed[0]

    example = run("torch_distributed.py")[0]
    batches = [example["batch"](step, rank) for step in range(20) for rank in (0, 1)]
    counts = {int(text.splitlines()[-1].split()[0]) for text in printed}
    assert counts == {sum(int(mask.sum()) for _, mask in batches)}
    assert printed[0].splitlines()[-1] == printed[1].splitlines()[-1]


def test_whitening_activations(run):
    variables, printed = run("whiten_activations.py")
    assert printed.endswith("tokens of 32 features\n")
    embedding, layer, whiten = (variables[x] for x in ("embedding", "layer", "exported"))
    rows = []
    with torch.no_grad():
        for tokens, mask in variables["sentences"](100):
            activations = layer(embedding(tokens), src_key_padding_mask=~mask)
            rows.append(whiten.module()(activations)[mask])
    variances = np.linalg.eigvalsh(np.cov(torch.cat(rows).numpy().T))
    assert variances[0] < 1e-6  # layer normalisation leaves one direction dead
    assert_close(variances[1:], 1, atol=0.3)


def test_the_ocean(run):
    variables, _ = run("ocean.py", ".")
    assert Path("ocean.png").read_bytes().startswith(b"\x89PNG")
    maps, tongue, land = (variables[name] for name in ("maps", "tongue", "land"))
    assert np.array_equal(np.isnan(maps.values[..., 1]), land.values)
    found, planted = maps.values[~land.values, 1], tongue.values[~land.values]
    assert_close(found, planted * 3 / 2**0.5, atol=0.25)
