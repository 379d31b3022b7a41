"""Each column's largest magnitude, which finds NaN, infinity and extreme units."""

from __future__ import annotations

from functools import partial

from ..._platform.backend import widen
from ..._platform.standard import Array, DType
from ..arithmetic import column_sums
from ..source import ROWS, Block, BlockHint, Source

REMEDY_IN_A_FIT = (
    "Drop or fill those values, or have `fit` estimate the NaN ones with "
    'missing="impute". missing="skip" leaves out only rows and features that are NaN '
    "throughout."
)


def column_magnitudes(
    source: Source, *, allow_nan: bool = False, remedy: str = REMEDY_IN_A_FIT
) -> Array:
    """Return each column's largest magnitude, and raise if one is not finite."""

    kernel = partial(_magnitudes, source.dtype, allow_nan)
    largest = source.backend.xp.maximum
    sizes = widen(source.fold(kernel, largest, BlockHint(ROWS, source.dtype)))
    source.require_finite(sizes, remedy)
    return sizes


def _magnitudes(dtype: DType, allow_nan: bool, block: Block) -> Array:
    # An empty block has no maximum, and its sum is the 0 that is needed.
    if block.values.shape[ROWS] == 0:
        return column_sums(block.dense(dtype))
    return block.magnitudes(dtype, allow_nan)
