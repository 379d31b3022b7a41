"""Making sets of vectors orthonormal, using only products and small factorisations."""

from __future__ import annotations

from ..._platform.backend import Backend, backend_of, cast, namespace, widen
from ..._platform.buffers import add_to_diagonal
from ..._platform.host import random_normal
from ..._platform.jit import jittable
from ..._platform.linalg import cholesky_solved, linalg
from ..._platform.standard import Array
from ..._platform.tracing import known_true, read_scalar
from ..arithmetic import diagonal, indicator, row_sums, safe_divide, safe_sqrt
from ..precision import prefers_slices
from ..products import matmul, product_over_rows, square_in_float64
from .eigenpairs import eigh

# Each round of orthonormalising gains about half the digits of the float.
MAX_ROUNDS = 4
PROBES = 16
# The products of b rows that nearly coincide can be indefinite by a few b ε. So their off-diagonal
# part is shrunk by this many b ε, which keeps Cholesky from failing.
RIDGE = 16.0


def ridge_for(backend: Backend, count: int) -> tuple[float, Array]:
    """Return the ridge for so many rows, and the matrix that applies it in `cholesky_qr`."""
    ridge = RIDGE * count * backend.epsilon(backend.widest_float)
    return ridge, add_to_diagonal(backend.full((count, count), 1 - ridge), ridge)


@jittable
def cholesky_qr(shrink: Array, rows: Array, *others: Array) -> list[Array]:
    """Take one round of Cholesky QR, and mix any other rows alike. Two leave only rounding."""
    return cholesky_solved(rows @ rows.mT * shrink, rows, *others)


def completed(axes: Array, variances: Array) -> Array:
    """Orthonormalise, and give the null components random directions, as the data gives none."""
    backend, (*stack, count, d) = backend_of(axes), axes.shape
    xp = backend.xp
    if count == 0:
        return axes
    first = int(read_scalar(xp.min(xp.count_nonzero(variances, axis=-2)), 0))
    if first == count:
        return orthonormal(axes, variances)
    anywhere = cast(random_normal(backend, (count - first, d), seed=0) * d**-0.5, axes.dtype)
    last = xp.where(variances[..., first:, :] > 0, axes[..., first:, :], anywhere)
    if stack or first == 0:
        return orthonormal(xp.concat([axes[..., :first, :], last], axis=-2), variances)
    # Random rows are far from orthogonal to the others, which would slow all of them down.
    live = orthonormal(axes[:first, :], variances[:first, :])
    for _ in range(2):
        last = last - matmul(matmul(last, live.mT), live)
        last = orthonormal(last - matmul(matmul(last, live.mT), live), variances[first:, :])
    return xp.concat([live, last], axis=-2)


def orthonormal(axes: Array, variances: Array) -> Array:
    """Orthonormalise by repeated Cholesky QR.

    Like Gram-Schmidt, it corrects each axis only against the earlier, stronger ones.
    """
    backend, xp, count = backend_of(axes), namespace(axes), axes.shape[-2]
    strengths = safe_divide(variances, variances[..., :1, :])
    if count > 8 * PROBES and _probes_find_no_error(axes, strengths):
        return axes
    identity, epsilon = backend.identity(count), backend.epsilon(axes.dtype)
    for _ in range(MAX_ROUNDS):
        overlaps = square_in_float64(axes.mT, prefers_slices(backend))
        errors = xp.abs(overlaps - identity)
        leaks = (errors * errors) @ (strengths * strengths)
        if known_true((errors < 16 * epsilon) & (leaks < _allowed_leak(strengths) ** 2)):
            break
        sizes = row_sums(errors * errors)
        if count > 8 * PROBES and known_true(sizes < epsilon):
            # Within rounding, the Cholesky factor is then I plus the errors' lower triangle.
            rows = backend.index_column(count)
            lower = (overlaps - identity) * (indicator(rows > rows.mT) + identity / 2)
            return axes - matmul(cast(lower, axes.dtype), axes)
        lengths = xp.sqrt(diagonal(overlaps))
        cosines = overlaps / lengths / lengths.mT
        # The ridge keeps Cholesky from failing on axes that nearly coincide.
        ridge = 4 * count**0.5 * epsilon
        lower = linalg.cholesky(cosines + ridge * identity)
        mix = linalg.inv(lower) * ((1 + ridge) ** 0.5 / lengths)
        axes = matmul(cast(mix, axes.dtype), axes)
        if known_true(row_sums(xp.abs(cosines - identity)) < 0.1):
            break
    return axes


def _allowed_leak(strengths: Array) -> Array:
    """Return half the residual that is promised for float32 data, divided by λ₁.

    An axis that overlaps another by δ has a residual of δ times the other's variance.
    """
    return 5e-7 + 5e-5 * strengths


def _probes_find_no_error(axes: Array, strengths: Array) -> bool:
    """Check VVᵀ - I on a few random vectors, which is cheaper than forming it."""
    backend = backend_of(axes)
    probes = random_normal(backend, (axes.shape[-2], PROBES), seed=0)
    probes = backend.xp.concat([probes * strengths**0, probes * strengths], axis=-1)
    mixed = matmul(cast(probes, axes.dtype).mT, axes)
    squares = (widen(product_over_rows(axes.mT, mixed.mT)) - probes) ** 2 / PROBES
    errors = row_sums(squares[..., :PROBES])
    leaks = row_sums(squares[..., PROBES:])
    orthogonal = errors < (20 * backend.epsilon(axes.dtype)) ** 2
    return known_true(orthogonal & (leaks < _allowed_leak(strengths) ** 2))


def orthonormal_beyond(basis: Array, block: Array) -> Array:
    """Return orthonormal rows that span the block's part outside the basis.

    Where the block has no independent direction left, its rounding errors supply one. Those of
    sparse data can lie inside the basis too, and then random directions take their place.
    """
    block, _ = _projected_round(basis, block)
    for round_ in range(2 * MAX_ROUNDS):
        block, settled = _projected_round(basis, block)
        if known_true(settled):
            break
        if round_ == MAX_ROUNDS - 2:
            anywhere = random_normal(backend_of(block), block.shape, seed=basis.shape[-2])
            block = namespace(block).where(settled, block, anywhere)
    return block


@jittable
def _projected_round(basis: Array, block: Array) -> tuple[Array, Array]:
    """Project and normalise once.

    Also tell whether that changed little enough to stop.
    """
    block, values, lengths = svqb(block - (block @ basis.mT) @ basis)
    return block, (values > 0.5) & (namespace(block).abs(lengths.mT - 1) < 0.25)


def svqb(block: Array) -> tuple[Array, Array, Array]:
    """Return nearly orthonormal rows of the same span (Stathopoulos and Wu's SVQB).

    Also returns the eigenvalues of the old rows' matrix of cosines, and their lengths.
    """
    xp, epsilon = namespace(block), backend_of(block).epsilon(block.dtype)
    overlaps = block @ block.mT
    lengths = safe_sqrt(diagonal(overlaps))
    values, vectors = eigh(safe_divide(safe_divide(overlaps, lengths), lengths.mT))
    mix = safe_divide(vectors / xp.sqrt(xp.clip(values, min=epsilon)), lengths)
    return mix @ block, values, lengths
