"""What each kind of work costs on a CPU and on a GPU, for the cost model in `route`.

The unit is one float32 operation at the speed of a large matrix product. A CPU's prices are ratios
of times on two cores. A GPU's come from times on an H100, where a millisecond is 5e10 units.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .._platform.backend import Backend
from .._platform.device import sparse_slowness
from .._platform.linalg import loops_over_stacks

READ = 500.0  # This is for each value that a pass takes from a file or a lazy collection.


class Prices(NamedTuple):
    # `eigh` costs these times the order, its square and its cube.
    eigh: tuple[float, float, float]
    # One call for a whole stack costs this times the cube for each further matrix, up to the order
    # from which the library loops.
    stacked_eigh: float
    looped_above: float
    call: float  # This starts a product or a factorisation, with the small steps around it.
    new_pass: float  # This starts a pass over the data.
    # For each value, a pass costs one of the first two for shifting it, and the last for each
    # vector.
    row_pass: float
    column_pass: float
    thin_product: float
    # For each entry, a product with the matrix costs the first, and the second for each vector.
    matrix_read: float
    matrix_product: float
    # For each stored value of a sparse matrix, a pass costs the first, and the second for each
    # vector. Storing its transpose costs the third, once.
    sparse_pass: float
    sparse_product: float
    transposing: float
    # A sparse XᵀX costs the first for each pair of stored values that share a row. From strips that
    # are made dense, it costs the second for each pair of any values.
    sparse_square: float
    dense_strips: float
    mapping_back: float  # This is for n² d, to turn all the Gram matrix's vectors into components.
    orthogonalising: float  # This is for each value of a block, and each vector of the basis.
    lanczos_step: float  # This is the overhead of a step, in calls and synchronisations.
    # Lanczos may take one of these blocks, since a narrow one needs fewer vectors in all.
    narrow_blocks: tuple[int, ...]
    searched_from: int  # Below this order, `eigh` of one matrix costs less than any search.
    tile: int  # A product is quickest with a multiple of so many vectors.

    def of_eigh(self, order: float, count: int = 1) -> float:
        """Return the cost of `eigh` on a stack of so many matrices."""
        linear, square, cube = self.eigh
        one = ((cube * order + square) * order + linear) * order
        further = one if order > self.looped_above else min(self.stacked_eigh * order**3, one)
        return one + (count - 1) * further


CPU = Prices(
    eigh=(0.0, 8000.0, 18.0),
    stacked_eigh=math.inf,
    looped_above=0,
    call=6e6,
    new_pass=1.5e8,
    row_pass=85.0,
    column_pass=160.0,
    thin_product=4.2,
    matrix_read=25.0,
    matrix_product=2.2,
    sparse_pass=400.0,
    sparse_product=32.0,
    transposing=0.0,
    sparse_square=400.0,
    dense_strips=4.0,
    mapping_back=15.0,
    orthogonalising=7.0,
    lanczos_step=1e8,
    narrow_blocks=(8, 16, 32, 64),
    searched_from=100,
    tile=8,
)
# A compiler takes about a second for each step of Lanczos, since the basis has a new shape in each.
# Compiling the other search takes as long as dozens of calls of `eigh` of order 500.
COMPILED = CPU._replace(call=3e7, lanczos_step=1e11, narrow_blocks=(), searched_from=500)
GPU = Prices(
    eigh=(5e8, 0.0, 55.0),
    stacked_eigh=1500.0,
    looped_above=math.inf,
    call=3.5e9,
    new_pass=5e9,
    row_pass=300.0,
    column_pass=300.0,
    thin_product=3.4,
    matrix_read=130.0,
    matrix_product=1.7,
    sparse_pass=1600.0,
    sparse_product=90.0,
    transposing=13_500.0,
    sparse_square=math.inf,
    dense_strips=2.1,
    mapping_back=2.0,
    orthogonalising=10.0,
    lanczos_step=1.5e11,
    narrow_blocks=(),
    searched_from=200,
    tile=32,
)
# Of the cubic term of a GPU's `eigh`, this much is arithmetic, which slow float64 makes dearer.
EIGH_ARITHMETIC = 4.0


def prices_on(backend: Backend, float64_cost: float) -> Prices:
    """`float64_cost` is that of a product in the widest float, as a multiple of float32's."""
    if not backend.is_gpu:
        return COMPILED if backend.uses_jit else CPU
    return GPU._replace(
        searched_from=(COMPILED if backend.uses_jit else GPU).searched_from,
        eigh=(*GPU.eigh[:2], GPU.eigh[2] + (float64_cost - 1) * EIGH_ARITHMETIC),
        sparse_product=GPU.sparse_product * sparse_slowness(backend),
        dense_strips=GPU.dense_strips * float64_cost,
        looped_above=32 if loops_over_stacks(backend) else math.inf,
        orthogonalising=GPU.orthogonalising + 3 * (float64_cost - 1),
    )
