"""The figures."""

import io
from itertools import combinations
from xml.etree import ElementTree

import array_api_strict
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from anypca import PCA, plot
from conformance import datasets
from conformance.oracle import assert_close

DATA = datasets.decaying(300, 200)
FIGURES = {
    "scree": lambda pca, X, **options: plot.scree(pca, **options),
    "loadings": lambda pca, X, **options: plot.loadings(pca, **options),
    "scores": plot.scores,
    "biplot": plot.biplot,
    "outliers": plot.outliers,
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("name", FIGURES)
@pytest.mark.parametrize(
    "put",
    [
        pd.DataFrame,
        lambda X: torch.asarray(X, requires_grad=True),
        lambda X: array_api_strict.asarray(
            X, device=array_api_strict.Device("device1")
        ),
    ],
)
def test_each_figure_draws_on_the_given_axes(name, put):
    pca = PCA(3).fit(put(DATA)).set_output(transform="polars")
    for X in (put(DATA), DATA):
        ax = plt.figure().add_subplot()
        assert FIGURES[name](pca, X, ax=ax) is ax
        ax.figure.canvas.draw()
        assert ax.has_data()
        assert "%" in ax.get_xlabel() + ax.get_ylabel()


def test_the_figures_show_the_models_numbers():
    pca = PCA(3).fit(DATA)
    bars = [bar.get_height() for bar in plot.scree(pca).patches]
    assert_close(bars, 100 * pca.explained_variance_ratio_, rtol=1e-12)

    ax = plot.scores(pca, DATA, components=(2, 0))
    assert_close(ax.collections[0].get_offsets().data, pca.transform(DATA)[:, [2, 0]])
    assert ax.get_xlabel() == f"PC3 ({pca.explained_variance_ratio_[2]:.1%})"

    ax, largest = plot.loadings(pca, component=1), abs(pca.loadings_[:, 1]).argmax()
    assert ax.patches[-1].get_width() == pca.loadings_[largest, 1]
    assert ax.get_yticklabels()[-1].get_text() == f"x{largest}"

    odd = DATA[pca.outliers(DATA, 0.3)]
    expected = np.column_stack([pca.hotelling_t2(odd), pca.q_residuals(odd)])
    flagged = plot.outliers(pca, DATA, alpha=0.3).collections[1].get_offsets().data
    assert_close(flagged, expected, rtol=1e-9)


def test_names_of_200_features_do_not_overlap():
    pca = PCA(3).fit(DATA)
    for ax in (plot.biplot(pca, DATA), plot.loadings(pca)):
        ax.figure.canvas.draw()
        names = [
            t for t in [*ax.texts, *ax.get_yticklabels()] if t.get_text()[:1] == "x"
        ]
        boxes = [plt.Text.get_window_extent(name) for name in names]
        assert len(boxes) >= 8
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


@pytest.mark.parametrize("name", [r"$\nonsense{$", r"a\$ and $\oops$", "_cost in $"])
def test_dollar_signs_stay_text(name):
    frame = pd.DataFrame(DATA[:, :2], columns=[name, "b"])
    pca = PCA().fit(frame)
    biplot = plot.biplot(pca, frame, labels=[name, "b"] * 150)
    for ax, texts in [
        (biplot, biplot.texts),
        (biplot, biplot.get_legend().get_texts()),
        (bars := plot.loadings(pca), bars.get_yticklabels()),
    ]:
        ax.figure.canvas.draw()  # mathematics like this would fail to parse
        assert name in [text.get_text().replace(r"\$", "$") for text in texts]


def test_what_cannot_be_drawn():
    with pytest.raises(ValueError, match="below n_components_=1; got 1"):
        plot.scores(PCA(1).fit(DATA), DATA)
    with pytest.raises(ValueError, match="one per row"):
        plot.scores(PCA(2).fit(DATA), DATA, labels=[1, 2])
    with pytest.raises(ValueError, match="stack"):
        plot.scree(PCA(2, batched=True).fit(DATA.reshape(3, 100, 200)))


def test_a_control_character_in_a_label_gives_valid_svg():
    ax = plot.scores(PCA(2).fit(DATA), DATA, labels=["a\x00b", "c\x1b"] * 150)
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.BytesIO(), format="svg")
    assert r"a\x00b" in "".join(ElementTree.fromstring(svg.getvalue()).itertext())
