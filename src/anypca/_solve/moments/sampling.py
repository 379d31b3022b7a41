"""The leading directions of a sample of rows, which a low-rank split takes out."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._platform.backend import namespace, widen
from ..._platform.jit import jittable
from ..._platform.linalg import linalg
from ..._platform.standard import Array
from ..arithmetic import column_sums, safe_divide
from ..methods import SPLIT_COUNTS

MAX_ROWS = 320


class RowSample(NamedTuple):
    """A sample whose columns are scaled to one size, and its strongest directions."""

    rows: Array  # (m, d)
    lengths: Array  # The columns were divided by these, (1, d).
    axes: Array  # (d, r)


@jittable
def leading_directions(shifted: Array, count: int) -> RowSample:
    """Find up to so many of them roughly, by one power step from a few rows."""
    step = math.ceil(shifted.shape[-2] / MAX_ROWS)
    xp, rows = namespace(shifted), widen(shifted[::step, :])
    lengths = xp.sqrt(column_sums(rows * rows))
    rows = safe_divide(rows, lengths)
    start = rows[: min(count, rows.shape[-1] // 2, max(rows.shape[-2] // 4, SPLIT_COUNTS[0])), :]
    axes, _ = linalg.qr(rows.mT @ (rows @ start.mT))
    return RowSample(rows, lengths, axes)
