"""The d×d operators, for data with more rows than columns."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

from .._platform.backend import cast, namespace
from .._platform.buffers import compact, subtract_row
from .._platform.stages import stage
from .._platform.standard import Array, DType
from .arithmetic import divide, product_over_rows, sum_across, sum_down
from .operators import LINES_PER_VECTOR, highest_stored_rounding, rounding_variance
from .pairs import Pairs
from .precision import FLOAT32_EPSILON, REPEATED_ERROR, SCATTERED_ERROR, Precision
from .source import ROWS, Block, Cut, Source, total
from .standardise import Standardised
from .weights import Mass


class Formed:
    """The covariance of rows that cannot be read again, from their moments alone."""

    name = "covariance_eigh"

    def __init__(self, precision: Precision, data: Standardised) -> None:
        self.precision, self.data, self.order = precision, data, data.moments.width

    @cached_property
    def matrix(self) -> Array:
        return self.data.covariance()

    def diagonal(self) -> Array:
        return self.data.variances

    def exposure(self) -> Array:
        return _exposure(self.data)

    def times(self, vectors: Array) -> Array:
        return vectors @ self.matrix

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        if self.data.moments.root is None:
            image = vectors @ self.matrix
            return image, image @ vectors.mT
        rows = self.data.root()
        scores = rows @ vectors.mT
        return scores.mT @ rows, scores.mT @ scores

    def residual(self, vectors: Array) -> Array:
        return sum_across(self.diagonal()) - sum_down(
            sum_across(self.times(vectors) * vectors)
        )

    def rounding(self, vectors: Array) -> Array:
        # Without a second pass, the rounding of float32 products stays in the result.
        data, xp = self.data, namespace(vectors)
        coarse = xp.sqrt(data.moments.coarse_squares) * data.factor
        typical, aligned = _norms_along(vectors, coarse)
        error = typical * (SCATTERED_ERROR * aligned + REPEATED_ERROR * typical)
        return xp.maximum(self._stored_rounding(vectors), FLOAT32_EPSILON * error)

    def highest_rounding(self) -> Array:
        data, coarse = self.data, sum_across(self.exposure())
        error = (SCATTERED_ERROR + REPEATED_ERROR) * FLOAT32_EPSILON * coarse
        return highest_stored_rounding(data) + error

    def _stored_rounding(self, vectors: Array) -> Array:
        norms = _norms_along(vectors, self.data.rounding)
        return rounding_variance(*norms, self.data.moments.mass.rows)

    def axes(self, pairs: Pairs) -> Array:
        return pairs.vectors

    def iterating(self, vectors: int) -> AbstractContextManager[None]:
        return nullcontext()


class Covariance(Formed):
    """The covariance of a source. Without a scatter, each product is a pass."""

    def __init__(
        self, source: Source, precision: Precision, data: Standardised
    ) -> None:
        super().__init__(precision, data)
        self.source, self.formed = source, data.moments.scatter is not None

    def exposure(self) -> Array:
        return super().exposure() if self.formed else self.diagonal()

    def times(self, vectors: Array) -> Array:
        if self.formed:
            return super().times(vectors)
        return self._pass(vectors, self.precision.products, inner=False)[0]

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        image, mean, inner = self._pass(vectors, vectors.dtype, inner=True)
        # The error in the data's mean would otherwise pass for variance.
        return image, inner - mean.mT * mean if self.data.centred else inner

    def residual(self, vectors: Array) -> Array:
        data, xp = self.data, namespace(vectors)
        mass, (origin, offset) = data.moments.mass, data.origin(vectors.dtype)
        axes = (vectors * data.factor).mT
        back = xp.concat([divide(vectors, data.factor), offset], axis=-2)
        kernel = partial(_residuals, origin, data.moments.unit, mass, axes, back)
        (squares,) = total(self.source, kernel, Cut(ROWS, vectors.dtype))
        return sum_across(squares * data.factor * data.factor) / mass.rows

    def rounding(self, vectors: Array) -> Array:
        return self._stored_rounding(vectors)

    def highest_rounding(self) -> Array:
        return highest_stored_rounding(self.data)

    def iterating(self, vectors: int) -> AbstractContextManager[None]:
        cut = Cut(ROWS, self.precision.products, 1, vectors * self.order)
        return nullcontext() if self.formed else self.source.passes(cut)

    def _pass(self, vectors: Array, dtype: DType, inner: bool) -> list[Array]:
        data, count = self.data, vectors.shape[-2]
        origin, offset, axes, along = _for_shifted_rows(data, vectors, dtype)
        mass = data.moments.mass
        kernel = partial(_products, origin, data.moments.unit, mass, axes, along, inner)
        cut = Cut(ROWS, dtype, LINES_PER_VECTOR * count, count * self.order)
        image, sums, *others = total(self.source, kernel, cut)
        image = (image - sums.mT * offset) * (data.factor / mass.rows)
        return [image, *(x / mass.rows for x in (sums, *others))]


@stage
def _exposure(data: Standardised) -> Array:
    return data.moments.coarse_squares * data.factor * data.factor


@stage
def _for_shifted_rows(data: Standardised, vectors: Array, dtype: DType) -> list[Array]:
    """An origin, what it leaves of the mean, the axes, and that offset along them.

    With those, `(X - origin) @ axes - offset @ axes` is `A @ vectors.mT`.
    """
    (origin, offset), axes = data.origin(dtype), (vectors * data.factor).mT
    return [origin, offset, compact(axes, dtype), cast(offset @ axes, dtype)]


@stage
def _products(
    origin: Array,
    unit: Array | None,
    mass: Mass,
    axes: Array,
    offset: Array,
    inner: bool,
    block: Block,
) -> list[Array]:
    shifted = block.shifted(origin, unit)
    weighted = scores = subtract_row(shifted @ axes, offset)
    if block.weights is not None:
        weighted = scores * cast(mass.relative(block.weights), scores.dtype)
    sums = [block.product(weighted, shifted), sum_down(weighted)]
    return [*sums, product_over_rows(weighted, scores)] if inner else sums


def _residuals(
    origin: Array,
    unit: Array | None,
    mass: Mass,
    axes: Array,
    back: Array,
    block: Block,
) -> list[Array]:
    shifted, xp = block.shifted(origin, unit), namespace(origin)
    scores = shifted @ axes - back[-1:, :] @ axes
    scores = xp.concat([scores, xp.ones_like(scores[:, :1])], axis=-1)
    if block.weights is not None:
        roots = xp.sqrt(mass.relative(block.weights))
        shifted, scores = shifted * roots, scores * roots
    return [block.residual_squares(shifted, scores, back)]


def _norms_along(vectors: Array, sizes: Array) -> tuple[Array, Array]:
    """The 2-norm and the 1-norm of `sizes * vector`."""
    xp = namespace(vectors)
    return xp.sqrt((vectors * vectors) @ (sizes * sizes).mT), xp.abs(vectors) @ sizes.mT
