"""Writing names beside points and arrows, where they cover nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ._canvas import Numbers, as_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A name can stand in any of these directions from its point, at any of these distances
# in typographic points. Beyond the first distance a line leads to it.
DIRECTIONS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1], [1, 0], [-1, 0], [0, 1], [0, -1]])
DISTANCES = (2.5, 9, 17, 26, 38)
LEADER = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
POINT_RADIUS = 2.0

ARROW = {"arrowstyle": "->", "color": "black", "shrinkA": 0, "shrinkB": 0}
LINE_LENGTH = 20  # A feature's name wraps at this many characters.


def name_points(
    ax: Axes, points: Numbers, names: Numbers, rows: Sequence[int], crowded: bool = True
) -> None:
    """Write each name at the nearest place that is free, or else at the least covered.

    If `crowded`, a name stays next to its point, and is left out unless it is clear of
    the other names there. The axes must be complete, so that their size is known.
    """
    from matplotlib.text import Text

    ax.figure.draw_without_rendering()
    pixels = ax.figure.dpi / 72
    places = ax.transData.transform(points) / pixels
    rows = [row for row in rows if np.isfinite(places[row]).all()]
    frame = ax.bbox.get_points() / pixels
    # Boxes are given by their lower left and upper right corners.
    taken = [Text.get_window_extent(x).get_points() / pixels for x in ax.texts if x.get_text()]
    if not crowded:
        taken += [places[row] + [[-POINT_RADIUS], [POINT_RADIUS]] for row in rows]

    distances = np.repeat(DISTANCES[:1] if crowded else DISTANCES, len(DIRECTIONS))
    directions = np.resize(DIRECTIONS, (len(distances), 2))
    for row in rows:
        text = as_text(names[row])
        half = _size_in_points(ax, text, "x-small") / 2
        offsets = directions * (half + distances[:, None])
        boxes = (places[row] + offsets)[:, None] + np.array([-half, half])
        outside = 4 * half.prod() - _overlaps(boxes, frame[None])
        covered = (_overlaps(boxes, np.reshape(taken, (-1, 2, 2))) + outside).round(3)
        best = int(covered.argmin())
        if not (crowded and covered[best]):
            ax.annotate(
                text,
                tuple(points[row]),
                tuple(offsets[best]),
                textcoords="offset points",
                ha="center",
                va="center",
                size="x-small",
                arrowprops=LEADER if distances[best] > DISTANCES[0] else None,
                in_layout=False,
            )
            taken.append(boxes[best])


def _overlaps(boxes: Numbers, others: Numbers) -> Any:
    """Return the area that each box shares with all the others."""
    low = np.maximum(boxes[:, None, 0], others[:, 0])
    high = np.minimum(boxes[:, None, 1], others[:, 1])
    return (high - low).clip(0).prod(axis=-1).sum(axis=-1)


def _size_in_points(ax: Axes, text: str, size: str) -> Numbers:
    from matplotlib.text import Text

    probe = Text(text=text, size=size, figure=ax.figure)
    return np.array(probe.get_window_extent().size * 72 / ax.figure.dpi)


def named_arrows(ax: Axes, tips: Numbers, names: Sequence[str], inner: Numbers) -> None:
    """Draw arrows from the origin, on equal axes so that their angles are true.

    Their names stand in a column on each side of the box `inner`, which holds all else.
    """
    texts, size = [as_text(name, LINE_LENGTH) for name in names], "x-small"
    sizes = np.array([_size_in_points(ax, text, size) for text in texts])
    width, height = ax.bbox.size * 72 / ax.figure.dpi
    on_right = tips[:, 0] >= 0
    sides = [np.flatnonzero(on_right == right) for right in (False, True)]
    # These are the two columns' widths, as shares of the axes' width, with some room.
    left, right = (min((sizes[side, 0].max(initial=0) + 12) / width, 0.3) for side in sides)
    centre, (across, up) = inner.mean(axis=0), np.ptp(inner, axis=0)
    span = max(across / (1 - left - right), 1.05 * up * width / height) or 1.0
    start = centre[0] - span * (1 + left - right) / 2
    tall = span * height / width
    bottom = centre[1] - tall / 2
    ax.set(xlim=(start, start + span), ylim=(bottom, bottom + tall), aspect="equal")

    for is_right, side in enumerate(sides):
        side = side[np.argsort(tips[side, 1])]
        heights = _spread_out((tips[side, 1] - bottom) / tall, (sizes[side, 1] + 3) / height)
        for index, level in zip(side, heights, strict=True):
            ax.annotate("", tuple(tips[index]), (0, 0), arrowprops=ARROW)
            ax.annotate(
                texts[index],
                tuple(tips[index]),
                (0.99 if is_right else 0.01, level),
                textcoords="axes fraction",
                ha="right" if is_right else "left",
                va="center",
                size=size,
                arrowprops=LEADER
                | {"linestyle": ":", "linewidth": 0.8, "relpos": (1 - is_right, 0.5)},
            )


def _spread_out(centres: Numbers, lengths: Numbers) -> Numbers:
    """Move sorted intervals apart, and into [0, 1], until none overlaps the next."""
    lengths = lengths / max(lengths.sum(), 1)
    packed = np.cumsum(lengths) - lengths / 2
    up = np.maximum.accumulate(centres - packed)
    down = np.minimum.accumulate((centres - packed)[::-1])[::-1]
    return np.asarray(packed + np.clip((up + down) / 2, 0, max(1 - lengths.sum(), 0)))
