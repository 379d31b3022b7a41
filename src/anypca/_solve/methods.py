"""The ways to form a covariance matrix, and the choice among them for each kind of caller.

    A fit                             `choose_method`
    A batch of a stream               `goes_to_host`, then `checked_products_saving`
    Code that may read no value       `fixed_method`

`precision` says which float types are worth trying on a device. Within one of those, the choice
here affects only the time: the rounding error is bounded from the whole pass, and more precision
is paid for if the guessed spectrum misled.
"""

from __future__ import annotations

import math
from enum import Enum

from .._platform.backend import Backend
from .._platform.tracing import is_in_graph
from .moments.dither import ALIKE_WITHIN, OFFSET_SHARE
from .power_law import PowerLaw, measured_power_law
from .precision import (
    DITHERED_SHARE,
    PRODUCT_ERROR,
    WEIGHT_BITS,
    Precision,
    allowed_error,
    float64_cost,
    has_even_weights,
    multiplies_float32_in_full,
    needs_the_host,
    prefers_slices,
)
from .settings import Settings
from .source import FEW_VALUES, Source

# A split takes out so many leading directions. With a column of ones and the dither, these make
# products of a fast width. Many more would round the remainder by enough to hide a null.
SPLIT_COUNTS = (6, 14, 30, 62)
MIN_SPLIT_COLUMNS = 128  # With fewer columns, float64 products cost no more than a split.
# With variances this far below the largest, most need a pass in float64 to refine them anyway.
FAINTEST = 1e-10
MARGIN = 1.3  # The guessed spectrum may be too flat by this factor.
SPLIT_MARGIN = 4.0  # A sample's directions leave more behind than the true ones would.

# Up to this many operations, float32 saves a stream less time than checking a batch takes.
WORTH_CHECKING = 2**27
CHECK_COST = 2.0  # That check takes about this times d³ operations, as measured.
# With fewer rows for each column, a batch's smallest variances are too far below the whole's.
LEAST_BATCH = 3


class Method(Enum):
    FLOAT32 = "float32 products of dithered rows"
    SPLIT = "the same, of what a few leading directions leave"
    FLOAT64 = "plain products in the widest float"
    DITHERED_FLOAT64 = "float64 products of dithered rows"
    SLICES = "exact float32 products of slices"
    BYTES = "exact float32 products of 8-bit integers"
    TWO_FLOATS = "exact products of slices, summed in pairs of float32"


def usual_method(slab: Source, precision: Precision) -> Method:
    """Return the method that a precision stands for, whatever the rows hold."""
    if precision.in_slices:
        return Method.SLICES
    if precision.in_float32 and (slab.density is None or not slab.backend.has_float64):
        return Method.FLOAT32
    return Method.DITHERED_FLOAT64 if precision.is_dithered else Method.FLOAT64


def choose_method(
    slab: Source, precision: Precision, settings: Settings, spectrum: PowerLaw | None
) -> tuple[Method, int]:
    """Return the quickest method for this slab, and how many directions a split takes out.

    `spectrum` is the plan's guess. If the plan could take no sample, this takes one of the slab.
    """
    backend, (*stack, n, d), method = slab.backend, slab.shape, usual_method(slab, precision)
    if stack or slab.density is not None or n * d <= FEW_VALUES:
        return method, 0
    xp, sample = backend.xp, slab.sample(1)
    is_bytes = sample.weights is None and sample.values.dtype in (xp.uint8, xp.int8, xp.bool)
    if is_bytes and 1 < float64_cost(backend) < math.inf:
        return Method.BYTES, 0
    if not (method is Method.FLOAT32 and precision.is_mixed):
        return method, 0

    spectrum = spectrum if spectrum and spectrum.is_measured else measured_power_law(slab, settings)
    count = 0 if spectrum is None else directions_to_split(spectrum, settings.n_components, n)
    if count is None:
        return Method.SLICES if prefers_slices(backend) else Method.FLOAT64, 0
    return Method.SPLIT if count else Method.FLOAT32, count


def checked_products_saving(batch: Source) -> float:
    """Return what a stream's batch should save by float32 products, or 0 for not trying them.

    It is gone before its moments are solved, so they must be checked for any later use.
    """
    n, d = batch.shape
    is_slab = batch.has_sample and batch.density is None and not is_in_graph(batch.storage)
    saving = float32_saving(batch) if is_slab and n >= LEAST_BATCH * d else 0.0
    return saving if saving > 0 and has_even_weights(batch) else 0.0


def float32_saving(batch: Source) -> float:
    """Return what a stream saves by float32 products, in columns of their width.

    Checking them must cost less. On a GPU with float64 nothing is saved, since the
    check would wait for a float64 factorisation, and slices need none.
    """
    backend, (n, d) = batch.backend, batch.shape
    if batch.dtype != backend.xp.float32 or n * d * d < WORTH_CHECKING:
        return 0.0
    if (backend.is_gpu and backend.has_float64) or not multiplies_float32_in_full(backend):
        return 0.0
    return (float64_cost(backend) - 1 - CHECK_COST * d / n) * d


def goes_to_host(batch: Source, half_life: float | None) -> bool:
    """Tell whether a device without float64 should leave a stream's batch to the host."""
    if batch.backend.has_float64 or is_in_graph(batch.storage):
        return False
    n, d = batch.shape
    few = n <= d  # These rows are no more to send than their scatter.
    uneven = n > WEIGHT_BITS * (half_life or math.inf) or not has_even_weights(batch)
    return few or uneven or batch.density is not None or needs_the_host(batch.backend)


def fixed_method(backend: Backend) -> Method:
    """Return the method that is accurate whatever the rows hold, and so needs no check."""
    return Method.FLOAT64 if backend.has_float64 else Method.TWO_FLOATS


def directions_to_split(spectrum: PowerLaw, rule: object, n: int) -> int | None:
    """Return the fewest that should leave float32 enough room, or None if no split would."""
    d = spectrum.width
    room = room_for_float32(spectrum, rule, d, n)
    # This estimates `rounding_multiplicity`, whose correlations are mostly the first component's.
    if room >= MARGIN * (1 + ALIKE_WITHIN / (2 * OFFSET_SHARE) * d / spectrum.total()):
        return 0
    if d < MIN_SPLIT_COLUMNS or max(_reported(spectrum, rule, d), 1) ** -spectrum.power < FAINTEST:
        return None
    room *= spectrum.total() / DITHERED_SHARE / SPLIT_MARGIN
    *fewer, most = SPLIT_COUNTS[:3]
    return next((x for x in fewer if room > spectrum.total(x + 1)), most)


def room_for_float32(spectrum: PowerLaw, rule: object, order: int, length: int) -> float:
    """Guess how many times the error of plain float32 products `check_accuracy` would allow."""
    k = _reported(spectrum, rule, order)
    # In wide data, the variances beyond the rank are shared among those within it.
    last = max(k, 1) ** -spectrum.power + spectrum.total(order + 1) / order
    # The last variances of a sample fall short of the law's (Marchenko and Pastur).
    last *= (1 - math.sqrt(k / max(order, length))) ** 2
    of_tail = allowed_error(spectrum.total(k + 1), float(spectrum.width - k))
    allowed = min(order * allowed_error(last, 1.0), of_tail if k < order else math.inf)
    return allowed / (PRODUCT_ERROR * spectrum.total())


def _reported(spectrum: PowerLaw, rule: object, order: int) -> int:
    k = spectrum.count_for(rule) if isinstance(rule, float) else rule
    return min(k, order) if isinstance(k, int) else order
