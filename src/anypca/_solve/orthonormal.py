"""Making sets of vectors orthonormal, with products and small factorisations alone."""

from __future__ import annotations

from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.host import gaussian, linalg
from .._platform.stages import stage
from .._platform.standard import Array
from .._platform.tracing import surely, value
from .arithmetic import diagonal, divide, product_over_rows, root, sum_across
from .pairs import eigh

# Each round of orthonormalising gains about half the digits of the float.
MOST_ROUNDS = 4
PROBES = 16


def with_nulls_filled(axes: Array, variances: Array) -> Array:
    """The data does not say where a null direction points: start it anywhere."""
    xp, (count, d) = namespace(axes), axes.shape[-2:]
    first = int(value(xp.min(xp.count_nonzero(variances, axis=-2)), 0))
    if first == count:
        return axes
    anywhere = gaussian(backend_of(axes), (count - first, d), seed=0) * d**-0.5
    last = xp.where(
        variances[..., first:, :] > 0,
        axes[..., first:, :],
        cast(anywhere, axes.dtype),
    )
    return xp.concat([axes[..., :first, :], last], axis=-2)


def orthonormal(axes: Array, variances: Array) -> Array:
    """Gram-Schmidt by Cholesky, so that weak axes yield to strong ones."""
    backend, xp, count = backend_of(axes), namespace(axes), axes.shape[-2]
    strengths = divide(variances, variances[..., :1, :])
    if count > 8 * PROBES and _probes_find_no_error(axes, strengths):
        return axes
    identity, epsilon = backend.identity(count), backend.epsilon(axes.dtype)
    for _ in range(MOST_ROUNDS):
        columns = widen(axes).mT
        overlaps = product_over_rows(columns, columns)
        errors = xp.abs(overlaps - identity)
        leaks = sum_across((errors * strengths.mT) ** 2)
        if surely((errors < 16 * epsilon) & (leaks < _allowed_leak(strengths) ** 2)):
            break
        lengths = xp.sqrt(diagonal(overlaps))
        cosines = overlaps / lengths / lengths.mT
        # The ridge keeps Cholesky from failing on axes that nearly coincide.
        ridge = 4 * count**0.5 * epsilon
        lower = linalg.cholesky(cosines + ridge * identity)
        mix = linalg.inv(lower) * ((1 + ridge) ** 0.5 / lengths)
        axes = cast(mix, axes.dtype) @ axes
        if surely(sum_across(xp.abs(cosines - identity)) < 0.1):
            break
    return axes


def _allowed_leak(strengths: Array) -> Array:
    """Half the residual that float32 data is promised, over λ₁.

    An axis that overlaps another by δ has a residual of δ times the other's variance.
    """
    return 5e-7 + 5e-5 * strengths


def _probes_find_no_error(axes: Array, strengths: Array) -> bool:
    """Random mixes show the length of each row of the error, at less cost."""
    backend = backend_of(axes)
    probes = gaussian(backend, (axes.shape[-2], PROBES), seed=0)
    probes = backend.xp.concat([probes * strengths**0, probes * strengths], axis=-1)
    mixed = cast(probes, axes.dtype).mT @ axes
    squares = (widen(product_over_rows(axes.mT, mixed.mT)) - probes) ** 2 / PROBES
    errors, leaks = sum_across(squares[..., :PROBES]), sum_across(squares[..., PROBES:])
    orthogonal = errors < (20 * backend.epsilon(axes.dtype)) ** 2
    return surely(orthogonal & (leaks < _allowed_leak(strengths) ** 2))


def orthonormal_beyond(basis: Array, block: Array) -> Array:
    """Orthonormal rows that span the block's part outside the basis.

    Where the block has run out of directions, its rounding errors supply new ones.
    """
    block, _ = _projected_round(basis, block)
    for _ in range(MOST_ROUNDS - 1):
        block, settled = _projected_round(basis, block)
        if surely(settled):
            break
    return block


@stage
def _projected_round(basis: Array, block: Array) -> tuple[Array, Array]:
    """One round, and whether it changed so little that another has nothing to mend."""
    block, values, lengths = svqb(block - (block @ basis.mT) @ basis)
    return block, (values > 0.5) & (namespace(block).abs(lengths.mT - 1) < 0.25)


def svqb(block: Array) -> tuple[Array, Array, Array]:
    """Nearly orthonormal rows of the same span (Stathopoulos and Wu's SVQB).

    Also gives the eigenvalues of the old rows' cosines, and their lengths.
    """
    xp, epsilon = namespace(block), backend_of(block).epsilon(block.dtype)
    overlaps = block @ block.mT
    lengths = root(diagonal(overlaps))
    values, vectors = eigh(divide(divide(overlaps, lengths), lengths.mT))
    mix = divide(vectors / xp.sqrt(xp.clip(values, min=epsilon)), lengths)
    return mix @ block, values, lengths
