"""What a pass is to measure of the rows, and how precisely."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._platform.standard import DType
from ..power_law import PowerLaw
from ..precision import Precision
from ..settings import Settings
from ..source import ROWS, BlockHint, Source

# A block needs this many rows for each column, for its product to outweigh the cost of
# adding a d×d matrix to the total.
ROWS_PER_COLUMN = 8
FLOAT32_RANGE, FLOAT64_RANGE = 1e12, 1e135


class MomentsRequest(NamedTuple):
    precision: Precision
    product_dtype: DType  # The rows are shifted and multiplied in this type.
    scatter: bool  # Whether to form the d×d scatter matrix, or only its diagonal.
    settings: Settings
    spectrum: PowerLaw | None = None  # The plan guessed this.

    @classmethod
    def of(
        cls,
        source: Source,
        precision: Precision,
        scatter: bool,
        settings: Settings,
        spectrum: PowerLaw | None = None,
    ) -> MomentsRequest:
        dtype = source.dtype if scatter and precision.in_slices else precision.product_dtype
        if source.density is not None:  # Sparse sums are too long for float32.
            dtype = source.backend.widest_float
        return cls(precision, dtype, scatter, settings, spectrum)

    @property
    def largest(self) -> float:
        """Between this size and its reciprocal, even a last digit can be squared and summed."""
        precision = self.precision  # Slices may come later, for a Gram matrix.
        is_narrow = precision.in_float32 and self.product_dtype == precision.product_dtype
        return FLOAT32_RANGE if is_narrow or precision.in_slices else FLOAT64_RANGE

    def hint(self, source: Source, axis: int = ROWS) -> BlockHint:
        *stack, n, d = source.shape
        min_lines = ROWS_PER_COLUMN * d if self.scatter else min(32, n // 16)
        size = math.prod(stack) * d * (d if self.scatter else 1)
        return BlockHint(axis, self.product_dtype, min_lines, size, forms_matrix=self.scatter)
