"""What all figures share: the model's numbers on the host, titles and text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._labels.grid import is_data_array
from .._labels.names import as_objects
from .._labels.reading import Input
from .._labels.samples import Samples
from .._model import apply
from .._model.fit import Fit
from .._model.summary import printable, require_single
from .._model.unknown import known
from .._pca import PCA
from .._platform.backend import NUMPY, backend_of, is_array
from .._platform.host import to_host
from .._platform.releases import optional
from .._platform.sparse import is_cupy_sparse
from .._solve.checks import is_count, raise_bad_parameter
from .._sources.values import computed, is_dask

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

Numbers = NDArray[Any]

ACCENT, MAX_NAME = "C3", 32
ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    return optional("matplotlib.pyplot").figure(layout="constrained").add_subplot()


def host(given: Any) -> Numbers:
    given = computed(given)
    return to_host(given) if is_array(given) else np.asarray(given)


def moved_to_data(pca: PCA, X: Any) -> PCA:
    """Move the model to the device of X, since it is the smaller of the two."""
    X = X.data if is_data_array(X) or is_cupy_sparse(X) else X
    place = NUMPY if is_dask(X) or not is_array(X) else backend_of(X)
    return pca if place.same_device(pca._base.backend) else pca.to(place.xp, place.device)


def read(pca: PCA, X: Any) -> tuple[Fit, Input]:
    features, k = pca._base.features, pca._count
    if features.sample_axes is None and getattr(X, "shape", ())[-1:] == (k,) != features.shape:
        raise ValueError(
            f"X has {k} features, as scores do, and the fit had {features.width}. Pass the rows "
            "themselves: a plot works out their scores."
        )
    fit, data = moved_to_data(pca, X)._read(X)
    data.samples.require_all_here()
    return fit, data


def on_rows(row_function: apply.RowFunction, fit: Fit, data: Input) -> Numbers:
    """Run a row function, and return a flat table on the host."""
    found = host(row_function.flat(fit, data))
    return found.astype(float).reshape(-1, found.shape[-1])


def row_names(samples: Samples, count: int) -> Numbers:
    """Return each row's label, or else its position."""
    index = samples.labels()
    return np.arange(count) if index is None else as_objects(index)


def shares(pca: PCA) -> Numbers:
    require_single(fit := pca._fit, "A plot")
    pca._whole_state.require_true_loadings("A plot")
    return to_host(known(fit.whole_model.ratios)).astype(float)


def title(pca: PCA, component: int) -> str:
    known = shares(pca)
    if not (is_count(component) and component < len(known)):
        raise_bad_parameter("A component", component, f"an int below n_components_={len(known)}")
    return f"PC{component + 1} ({known[component]:.1%})"


def titles(pca: PCA, components: Sequence[int]) -> dict[str, str]:
    if len(components) != 2:
        raise_bad_parameter("components", components, "a pair")
    return {"xlabel": title(pca, components[0]), "ylabel": title(pca, components[1])}


def as_text(name: object, line_length: int = MAX_NAME) -> str:
    """Shorten and wrap a name, and keep matplotlib from reading it as mathematics."""
    if isinstance(name, datetime):
        name = np.datetime64(name.replace(tzinfo=None))
    if isinstance(name, np.datetime64):
        name = np.datetime_as_string(name, "auto")
    text, half = printable(str(name)), MAX_NAME // 2
    text = text if len(text) <= MAX_NAME else f"{text[: half - 1]}…{text[-half:]}"
    text = textwrap.fill(text, line_length) if len(text) > line_length else text
    return text.replace("$", r"\$")


def show_dates(axis: Axis) -> None:
    from matplotlib.dates import ConciseDateFormatter

    axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def largest(sizes: Numbers, top: int) -> Numbers:
    if not is_count(top, least=1):
        raise_bad_parameter("top", top, "an int of at least 1")
    return np.argsort(-sizes, kind="stable")[:top]


def point_style(count: int) -> dict[str, Any]:
    """Make points smaller and fainter for more rows, so that density still shows."""
    crowding = max(count / 500, 1)
    size = max(18 / crowding**0.5, 1.5)
    alpha = max(0.85 / crowding**0.3, 0.1)
    return {"s": size, "alpha": alpha, "linewidths": 0, "rasterized": count > 5000}
