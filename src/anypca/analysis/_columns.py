"""Which columns vary among some rows, and which take more than two values."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .._model.missing import as_dense
from .._platform.backend import namespace
from .._platform.host import to_host
from .._platform.standard import Array, DType
from .._solve.arithmetic import column_maxima
from .._solve.moments.measure import measure_moments
from .._solve.moments.request import MomentsRequest
from .._solve.moments.standardise import standardise
from .._solve.precision import precision_for
from .._solve.settings import Settings
from .._solve.source import ROWS, Block, BlockHint
from .._sources.base import BaseSource
from .._statistics.missing.observed import ObservedColumns

Mask = NDArray[np.bool_]


def are_varying(source: BaseSource, complete: bool) -> Mask:
    """Flag the columns that a fit would not count as constant or as empty."""
    backend, settings = source.backend, Settings(None, scale=True)
    if complete:
        precision = precision_for(backend, source.dtype, backend.widest_float)
        moments = measure_moments(source, MomentsRequest.of(source, precision, False, settings))
    else:
        columns = ObservedColumns.of(as_dense(source))
        moments = columns.moments(source, 0 * columns.mean, columns.mean**0)
    return np.asarray(to_host(standardise(moments, settings).variances)[0] > 0)


def have_three_values(source: BaseSource) -> Mask:
    def merged(a: Array, b: Array) -> Array:
        return _three_values(namespace(a).concat([a, b], axis=ROWS))

    hint = BlockHint(ROWS, source.dtype, dense_width=source.shape[-1])
    return np.asarray(
        np.isfinite(to_host(source.fold(partial(_of_block, source.dtype), merged, hint))[1])
    )


def _of_block(dtype: DType, block: Block) -> Array:
    values = block.dense(dtype)
    xp = namespace(values)
    values = values if block.weights is None else xp.where(block.weights > 0, values, math.nan)
    return _three_values(values)


def _three_values(values: Array) -> Array:
    """Return each column's least value, one in between and its largest, or infinity for none."""
    xp, is_value = namespace(values), namespace(values).isfinite(values)
    least, largest = (
        sign * column_maxima(xp.where(is_value, sign * values, -math.inf)) for sign in (-1, 1)
    )
    between = column_maxima(xp.where((values > least) & (values < largest), values, -math.inf))
    return xp.concat([least, between, largest], axis=ROWS)
