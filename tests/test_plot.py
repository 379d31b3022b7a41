"""The figures."""

import io
from datetime import timedelta
from itertools import combinations
from xml.etree import ElementTree

import array_api_strict
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr
from sklearn.datasets import load_breast_cancer

from anypca import PCA, analysis, convert, plot
from conformance import datasets
from conformance.oracle import SVD, assert_close, signed

DATA = datasets.decaying(300, 200)
FIGURES = {
    "scree": lambda pca, X, **options: plot.scree(pca, **options),
    "loadings": lambda pca, X, **options: plot.loadings(pca, **options),
    "scores": plot.scores,
    "biplot": plot.biplot,
    "outliers": plot.outliers,
    "circle": plot.correlation_circle,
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
        lambda X: array_api_strict.asarray(X, device=array_api_strict.Device("device1")),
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
    for ax in (plot.biplot(pca, DATA), plot.loadings(pca), plot.correlation_circle(pca, DATA)):
        ax.figure.canvas.draw()
        names = [t for t in [*ax.texts, *ax.get_yticklabels()] if t.get_text()[:1] == "x"]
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


FRAME = pd.DataFrame(DATA[:40, :5], [f"row {i}" for i in range(40)], list("abcde"))


def texts(ax):
    return [text.get_text() for text in ax.texts if text.get_text()]


def test_rows_carry_their_names():
    pca = PCA(2).fit(FRAME)
    ax = plot.scores(pca, FRAME, names=True)
    places = {text.get_text(): text.xy for text in ax.texts}
    assert_close([places[name] for name in FRAME.index], pca.transform(FRAME))
    assert texts(plot.scores(pca, FRAME, names=["only"] + [None] * 39)) == ["only"]
    odd = FRAME.copy()
    odd.loc["row 7", "c"] += 50
    assert texts(plot.outliers(pca, odd))[0] == "row 7"


def test_the_biplot_says_what_it_leaves_out_and_has_a_scale():
    assert sorted(texts(plot.biplot(PCA(2).fit(FRAME), FRAME))) == list("abcde")
    pca = PCA(2).fit(DATA)
    ax = plot.biplot(pca, DATA)
    assert "Longest 15 of 200 features" in texts(ax)
    ax.figure.canvas.draw()
    name = next(text for text in ax.texts if text.get_text().startswith("x"))
    scales = zip(ax.child_axes, ("get_xlim", "get_ylim"), strict=True)
    units = [getattr(edge, end)()[1] / getattr(ax, end)()[1] for edge, end in scales]
    assert_close(np.multiply(name.xy, units), pca.loadings_[int(name.get_text()[1:])], rtol=1e-9)


@pytest.mark.parametrize("scale", [False, True])
def test_the_circle_shows_correlations(scale):
    pca = PCA(2, scale=scale).fit(FRAME)
    ax = plot.correlation_circle(pca, None if scale else FRAME)
    tips = {text.get_text(): text.xy for text in ax.texts}
    expected = np.corrcoef(FRAME.T, pca.transform(FRAME).T)[:5, 5:]
    assert_close([tips[name] for name in "abcde"], expected, atol=1e-9)
    with pytest.raises(ValueError, match="Pass X"):
        plot.correlation_circle(PCA(2).fit(FRAME).truncate())


@pytest.mark.parametrize("statistic", ["corr", "cov"])
def test_the_circle_of_a_published_matrix(statistic):
    pca = convert.from_covariance(getattr(FRAME, statistic)(), n_samples=len(FRAME), n_components=2)
    tips = {text.get_text(): text.xy for text in plot.correlation_circle(pca).texts}
    rows = FRAME / FRAME.std() if statistic == "corr" else FRAME
    expected = np.corrcoef(FRAME.T, pca.transform(rows).T)[:5, 5:]
    assert_close([tips[name] for name in "abcde"], expected, atol=1e-9)


@pytest.mark.parametrize(
    "call",
    [plot.loadings, plot.correlation_circle, analysis.rotate, lambda x: plot.biplot(x, FRAME)],
)
def test_edited_loadings_are_refused_until_the_components_agree(call):
    pca = PCA(2, scale=True).fit(FRAME)
    pca.loadings_[:, 0] *= -1
    with pytest.raises(ValueError, match="components_"):
        call(pca)
    pca.components_[0] *= -1
    call(pca)
    pca.loadings_ = "my own"
    with pytest.raises(ValueError, match="components_"):
        call(pca)
    pca.loadings_ = pd.DataFrame(pca.components_.T * np.sqrt(pca.explained_variance_))
    call(pca)


def test_the_circle_leaves_out_a_skipped_feature():
    pca = PCA(2, feature_weight=[1, 1, 0, 1, 1]).fit(FRAME)
    ax = plot.correlation_circle(pca, FRAME, top=4)
    assert {text.get_text() for text in ax.texts} >= set("abde")
    ax = plot.correlation_circle(pca, FRAME)
    assert all(not np.any(text.xy) for text in ax.texts if text.get_text() == "c")


def test_an_ellipse_holds_its_share_of_a_group():
    groups = np.arange(4000) % 2
    X = datasets.noise(4000, 2) @ [[2, 1], [0, 0.5]] + groups[:, None] * [0, 6]
    ax = plot.scores(PCA(2).fit(X), X, labels=groups, ellipses=0.8)
    scores = PCA(2).fit_transform(X)
    assert len(ax.patches) == 2
    for group, ellipse in enumerate(ax.patches):
        places = ax.transData.transform(scores[groups == group])
        inside = ellipse.contains_points(places, 0)
        assert_close(inside.mean(), 0.8, atol=0.02)


LEVELS = ["low", "middle", "high"]


@pytest.mark.parametrize(
    ("labels", "legend"),
    [
        (pd.Categorical(["high", "low", None, "middle"] * 10, LEVELS, True), LEVELS),
        (pl.Series(["high", "low", None, "middle"] * 10, dtype=pl.Enum(LEVELS)), LEVELS),
        (["b", "a", np.nan, "b"] * 10, ["a", "b"]),
        (np.array([10, 2, np.nan, 2] * 10), ["2.0", "10.0"]),
        (pd.Series(["b", "a", pd.NA, "b"] * 10, FRAME.index, "string"), ["a", "b"]),
    ],
)
def test_groups_keep_their_order_and_a_missing_label_is_no_group(labels, legend):
    ax = plot.scores(PCA(2).fit(FRAME), FRAME, labels=labels)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == legend
    assert sum(len(dots.get_offsets()) for dots in ax.collections) == 40


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_the_control_chart_runs_over_a_frames_times(zone):
    frame = FRAME.set_axis(pd.date_range("2020", periods=40, tz=zone))
    pca = PCA(2).fit(frame)
    ax, found = (plot.control_chart(pca, frame, alpha=0.2), analysis.monitor(pca, frame, 0.2))
    ax.figure.canvas.draw()
    assert ax.lines[0].get_xdata()[1] == np.datetime64("2020-01-02")
    assert_close(ax.lines[0].get_ydata(), found.t2 / found.t2_limit, rtol=1e-9)
    assert_close(ax.lines[1].get_ydata(), found.q / found.q_limit, rtol=1e-9)
    assert len(ax.collections[0].get_offsets()) == found.flagged.sum() > 0


def test_intervals_on_the_scree_plot():
    pca = PCA(3).fit(FRAME)
    intervals = analysis.bootstrap(pca, FRAME, 50)
    lines = np.array(plot.scree(pca, intervals=intervals).collections[0].get_segments())
    assert_close(lines[..., 1].T / 100, np.array(intervals.explained_variance_ratio), rtol=1e-12)
    with pytest.raises(ValueError, match="number of intervals"):
        plot.scree(pca.truncate(2), intervals=intervals)


CANCER = load_breast_cancer(as_frame=True).data


def test_a_biplot_has_equal_axes_and_names_clear_of_its_arrows():
    ax = plot.biplot(PCA(2).fit(CANCER), CANCER)
    ax.figure.canvas.draw()
    across, up = np.diff(ax.transData.transform([[0, 0], [1, 1]]), axis=0)[0]
    assert_close(across, up, rtol=1e-6)
    names = [text for text in ax.texts if hasattr(text, "xy") and text.get_text()]
    tips = ax.transData.transform([name.xy for name in names])
    assert len(names) == 15
    assert not any(plt.Text.get_window_extent(x).count_contains(tips) for x in names)


def test_forty_names_of_rows_do_not_collide():
    X = CANCER[:41].set_axis([f"Competitor {i}" for i in range(41)])
    ax = plot.scores(PCA(2, scale=True).fit(X), X, names=True)
    ax.figure.canvas.draw()
    boxes = [plt.Text.get_window_extent(name) for name in ax.texts]
    assert len(boxes) == 41
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_twenty_groups_get_a_legend_and_are_drawn_mixed():
    labels = np.repeat([f"type {i:02}" for i in range(20)], 15)
    pca = PCA(2).fit(DATA)
    ax = plot.scores(pca, DATA, labels=labels, ellipses=True)
    legend, dots = ax.get_legend(), ax.collections[0]
    keys = zip(legend.texts, legend.legend_handles, strict=True)
    colours = {text.get_text(): tuple(key.get_color()[:3]) for text, key in keys}
    assert len(set(colours.values())) == len(ax.patches) == 20
    rows = [list(pca.transform(DATA)[:, 0]).index(x) for x in dots.get_offsets()[:, 0]]
    assert_close(dots.get_facecolors()[:, :3], [colours[x] for x in labels[rows]])
    assert len(set(labels[rows[-15:]])) > 5
    with pytest.raises(ValueError, match="300 groups"):
        plot.scores(pca, DATA, labels=list(map(str, range(300))))


def test_a_scree_plot_of_200_features_is_not_flat():
    ax = plot.scree(PCA().fit(datasets.planted(1000, 200, 8, 4)))
    assert ax.patches[0].get_height() > 0.9 * ax.get_ylim()[1]


def test_the_circle_of_a_weighted_fit():
    weights = np.arange(40) % 4
    pca = PCA(2).fit(FRAME, sample_weight=weights)
    ax = plot.correlation_circle(pca, FRAME, sample_weight=weights)
    tips = {text.get_text(): text.xy for text in ax.texts}
    repeated = np.repeat(np.c_[FRAME, pca.transform(FRAME)], weights, axis=0)
    expected = np.corrcoef(repeated.T)[:5, 5:]
    assert_close([tips[name] for name in "abcde"], expected, atol=1e-9)
    with pytest.raises(ValueError, match="fitted with weights"):
        plot.correlation_circle(pca, FRAME)


SPECTRA, AXES = DATA[:, :24], signed(SVD(DATA[:, :24]).axes)
LOADINGS = AXES * np.sqrt(SVD(SPECTRA).variances)[:, None]
WAVES, DAYS = np.linspace(4000, 550, 24), pd.date_range("2020-03-20", periods=24)


@pytest.mark.parametrize(
    ("X", "places"),
    [
        (pd.DataFrame(SPECTRA, columns=WAVES), WAVES),
        (pl.DataFrame(SPECTRA, schema=[*map(str, WAVES)]), WAVES),
        (pd.DataFrame(SPECTRA).rename_axis(columns="hour"), np.arange(24)),
        (pd.DataFrame(SPECTRA, columns=DAYS.tz_localize("Europe/Paris")), DAYS),
        (pd.DataFrame(SPECTRA, columns=DAYS.to_period()), DAYS),
        (pd.DataFrame(SPECTRA, columns=DAYS.strftime("%FT00:00Z")), DAYS),
        (pd.DataFrame(SPECTRA, columns=pd.to_timedelta(WAVES, "s")), WAVES),
        (xr.DataArray(SPECTRA, {"day": DAYS}, ["site", "day"]), DAYS),
    ],
)
def test_ordered_labels_give_a_curve_also_after_saving(X, places):
    pca = PCA(3).fit(X)
    pca.save(file := io.BytesIO())
    for model in (pca, PCA.load(io.BytesIO(file.getvalue()))):
        ax = plot.loadings(model, component=1)
        ax.figure.canvas.draw()
        assert not ax.patches
        assert np.array_equal(ax.lines[0].get_xdata(), places)
        assert_close(ax.lines[0].get_ydata(), LOADINGS[1], atol=1e-9)
    assert len(plot.loadings(pca, top=5).patches) == 5


@pytest.mark.parametrize("columns", [None, np.roll(WAVES, 1), [f"a{i:02}" for i in range(24)]])
def test_other_labels_give_bars(columns):
    assert len(plot.loadings(PCA(3).fit(pd.DataFrame(SPECTRA, columns=columns))).patches) == 20


def test_two_axes_give_a_map_with_gaps_at_skipped_features():
    images = SPECTRA.reshape(-1, 4, 6)
    ax = plot.loadings(PCA(2, sample_axes=0).fit(images))
    assert_close(ax.collections[0].get_array().data, LOADINGS[0].reshape(4, 6), atol=1e-9)
    assert ax.yaxis_inverted()

    coordinates = {"lat": [30, 10, -10, -30], "sensor": [r"$\oops$", *"bcdef"]}
    field = xr.DataArray(images, coordinates, ["time", *coordinates]).expand_dims("level", 1)
    field = field.where((field.lat > -30) | (field.sensor != "f"))
    ax = plot.loadings(PCA(2, sample_axes="time", missing="skip").fit(field))
    ax.figure.canvas.draw()
    assert np.flatnonzero(ax.collections[0].get_array().mask).tolist() == [23]
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_ylim()) == ("sensor", "lat", (-40, 40))


def test_loadings_of_a_rotation():
    pca = PCA(3).fit(pd.DataFrame(SPECTRA, columns=WAVES))
    rotation, ax = analysis.rotate(pca, "oblimin"), plt.figure().add_subplot()
    for component in range(3):
        plot.loadings(pca, component=component, rotation=rotation, ax=ax)
    assert_close([x.get_ydata() for x in ax.lines[::2]], rotation.loadings.T.values, atol=1e-12)
    share = rotation.variances[2] / SVD(SPECTRA).variances.sum()
    assert ax.get_legend().texts[2].get_text() == f"rotated PC3 ({share:.1%})"
    with pytest.raises(ValueError, match="equal width"):
        plot.loadings(PCA(3).fit(DATA), rotation=rotation)
    with pytest.raises(ValueError, match=r"a result of anypca\.analysis\.rotate"):
        plot.loadings(pca, rotation="varimax")


@pytest.mark.parametrize("far", [10, 1e3, 1e8])
def test_extreme_rows_leave_room_for_the_others(far):
    pca, X = PCA(3).fit(DATA), DATA.copy()
    X[:2] += far * datasets.noise(2, 200)
    ax = plot.outliers(pca, X)
    ax.figure.canvas.draw()
    bulk, flagged = (
        (ax.transData - ax.transAxes).transform(x.get_offsets()) for x in ax.collections
    )
    assert bulk.max(axis=0).min() > 0.2
    assert flagged.max() < 1


def test_q2_on_the_scree_plot():
    X = datasets.planted(100, 8, 2, 0.5)
    found = analysis.cross_validate(pca := PCA(4).fit(X), X)
    _, q2, best = plot.scree(pca, cross_validation=found).lines
    assert_close(q2.get_ydata(), 100 * found.q2[1:])
    assert best.get_xydata().tolist() == [[2, 100 * found.q2[2]]]
    with pytest.raises(ValueError, match="cross-validated n_components"):
        plot.scree(pca.truncate(3), cross_validation=found)


IN_WORDS = pd.DataFrame(DATA[:, :50], columns=[f"{900 + 2 * i} nm" for i in range(50)])
NANOMETRES = 900 + 2 * np.arange(50)


@pytest.mark.parametrize(
    "kind", [list, np.array, torch.tensor, pd.Index, pd.Series, pl.Series, xr.DataArray]
)
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1), np.arange(50) * 7 % 50])
def test_loadings_over_given_positions(kind, order):
    svd, x = SVD(DATA[:, :50]), NANOMETRES[order]
    ax = plot.loadings(PCA(2).fit(IN_WORDS), component=1, x=kind(x.tolist()))
    places, heights = ax.lines[0].get_data()
    expected = dict(zip(x, signed(svd.axes)[1] * svd.variances[1] ** 0.5, strict=True))
    assert abs(np.diff(places)).tolist() == [2] * 49
    assert_close(heights, [expected[place] for place in places], atol=1e-9)


@pytest.mark.parametrize("kind", [lambda x: x, pd.Series, list, lambda x: pl.Series(list(x))])
def test_given_times_keep_their_order_where_the_clocks_go_back(kind):
    times = pd.date_range("2020-10-25 00:00", periods=50, freq="10min", tz="Europe/Paris")
    pca = PCA(1).fit(np.outer([-1, 0, 1], np.arange(1, 51)))
    places, heights = plot.loadings(pca, x=kind(times)).lines[0].get_data()
    assert_close(heights, np.arange(1, 51), rtol=1e-12)
    assert (places == np.datetime64("2020-10-25T00:00") + 10 * np.arange(50)).all()


def test_periods_and_durations_are_positions():
    pca, quarters = PCA(1).fit(IN_WORDS), pd.period_range("2000Q1", periods=50, freq="Q")
    assert plot.loadings(pca, x=quarters).lines[0].get_xdata()[1] == np.datetime64("2000-04-01")
    ax = plot.loadings(pca, x=[timedelta(minutes=i) for i in range(50)])
    assert (ax.lines[0].get_xdata()[2], ax.get_xlabel()) == (120, "(s)")


def test_a_feature_between_skipped_ones_gets_a_marker():
    weights = np.ones(50)
    weights[[1, 10, 12]] = 0
    line = plot.loadings(PCA(1, feature_weight=weights).fit(IN_WORDS), x=range(50)).lines[0]
    assert (line.get_marker(), np.flatnonzero(line.get_markevery()).tolist()) == ("o", [0, 11])


def test_given_positions_are_checked_and_named():
    pca, named = PCA(2).fit(IN_WORDS), pd.Series(NANOMETRES, IN_WORDS.columns, name="$nm$")
    ax = plot.loadings(pca, x=named, rotation=analysis.rotate(pca))
    assert ax.get_xlabel() == r"\$nm\$"
    assert plot.loadings(pca, x=pd.date_range("2020", periods=50)).lines[0].get_xdata().size == 50
    for text, options in [
        (r"shape of x must be \(50,\)", {"x": NANOMETRES[1:]}),
        ("shape of x", {"x": 900}),
        ("numbers or dates", {"x": IN_WORDS.columns}),
        ("finite", {"x": NANOMETRES * np.nan}),
        ("finite", {"x": np.ma.masked_equal(NANOMETRES, NANOMETRES[3])}),
        ("another order", {"x": named[::-1]}),
        ("only one", {"x": NANOMETRES, "top": 5}),
    ]:
        with pytest.raises(ValueError, match=text):
            plot.loadings(pca, **options)
