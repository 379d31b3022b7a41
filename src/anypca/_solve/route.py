"""A cost model: which route is cheapest, from shape, k, type and kind of device."""

from __future__ import annotations

from typing import NamedTuple

from .settings import Settings

# The largest matrix that a dense route forms: 3.2 GB in float64, and `eigh` holds
# about five of that size.
LARGEST_ORDER = 20_000

# Costs, in float32 operations at the speed of a large product.
EIGH = 20.0  # per order³
THIN_PRODUCT = 1.5  # per operation, when one side is only a block of vectors
MATRIX_READ = 8  # reading the formed matrix costs as much as this many more vectors
SPARSE_PRODUCT = 12.0  # likewise, with a sparse matrix
SPARSE_SQUARE = 150.0  # per pair of stored cells that share a row
STEP_CPU, STEP_GPU = 1e8, 3e10  # the calls and synchronisations of one Krylov step

# A sparse product costs about the same for each vector, from this many on. So a block
# is no wider, unless each pass must also read the matrix.
SPARSE_BLOCK = 16

USUAL_STEPS = 9  # on a decaying spectrum, to float32 accuracy
PATIENT_STEPS = 24  # when Krylov was asked for by name
LAST_RESORT_STEPS = 2000  # when there is no dense route to go to


class Route(NamedTuple):
    gram: bool  # the n×n side, not the d×d one
    dense_fits: bool
    pairs: int = 0  # that Krylov finds; 0 for `eigh` alone
    block: int = 0  # of its vectors in each product
    matrix_free: bool = False  # Krylov multiplies by the data, not by a formed matrix
    most_steps: int = 0


def choose_route(
    n: int,
    d: int,
    settings: Settings,
    float64: bool,
    accelerated: bool,
    density: float | None = None,
    formed: bool = False,
    in_memory: bool = True,
    gives_columns: bool = True,
) -> Route:
    """The cheapest route. `formed` says that the covariance matrix comes anyway."""
    solver, k = settings.svd_solver, settings.n_components
    named_side = solver in ("covariance_eigh", "gram_eigh")
    gram = (
        solver == "gram_eigh" if named_side else d > n and gives_columns and not formed
    )
    order, length = (n, d) if gram else (d, n)
    dense = Route(gram, dense_fits=order <= LARGEST_ORDER)

    count = _pair_count(k, settings.n_oversamples) if isinstance(k, int) else 0
    alone = not (settings.batched or settings.differentiable)
    if not (solver in ("auto", "krylov") and alone and 0 < 4 * count <= order):
        if not dense.dense_fits:
            raise ValueError(_too_large(n, d, order, settings))
        return dense

    width, block = 2.0 if float64 else 1, count
    forming = width * length * order**2
    by_data = 4 * width * THIN_PRODUCT * length * order * block
    if density is not None:
        block = (
            count if accelerated else min(count, SPARSE_BLOCK * (1 if in_memory else 2))
        )
        forming = min(
            2 * length * order**2, SPARSE_SQUARE * density**2 * length * order**2
        )
        by_data = 4 * width * SPARSE_PRODUCT * density * length * order * block
    by_matrix = 4 * order**2 * (count + MATRIX_READ)
    # A narrower block takes more steps, but fewer vectors in all.
    usual = USUAL_STEPS * (1.5 if float64 else 1)
    steps = usual * (1 + count / block) / 2

    def upkeep(block: int, steps: float) -> float:
        basis = steps * block
        calls = STEP_GPU if accelerated else STEP_CPU
        return 16 * order * basis * block + 2 * EIGH * basis**3 / steps + calls

    if not dense.dense_fits:
        return Route(
            gram, False, count, block, True, LAST_RESORT_STEPS * count // block
        )
    matrix_free = not formed and steps * by_data < forming + usual * by_matrix
    if not matrix_free:
        block, steps = count, usual
    step = upkeep(block, steps) + (by_data if matrix_free else by_matrix)
    affordable = (EIGH * order**3 + (forming if matrix_free else 0)) / step
    if solver == "krylov":
        most = max(affordable, PATIENT_STEPS * count / block)
    elif affordable < steps:
        return dense
    else:  # Steps before a handover are wasted, so go on only while well ahead.
        most = max(affordable / 2, 1.5 * steps) if block == count else affordable
    return Route(gram, True, count, block, matrix_free, int(most))


def _pair_count(k: int, oversamples: int) -> int:
    """Products are fastest on multiples of 8 vectors."""
    return max(16, (k + max(oversamples, 4)) // 8 * 8, (k + 11) // 8 * 8)


def _too_large(n: int, d: int, order: int, settings: Settings) -> str:
    if min(n, d) <= LARGEST_ORDER:
        advice = f'svd_solver="auto" would use a matrix of order {min(n, d):,}'
    else:
        advice = (
            'Ask for a few components with an int n_components and svd_solver="auto" '
            'or "krylov" (not batched or differentiable), which forms no such matrix'
        )
    return (
        f"{n:,}×{d:,} data with n_components={settings.n_components!r} and "
        f"svd_solver={settings.svd_solver!r} needs a {order:,}×{order:,} matrix; the "
        f"limit is {LARGEST_ORDER:,}×{LARGEST_ORDER:,}. {advice}."
    )


def require_square_fits(d: int) -> None:
    if d > LARGEST_ORDER:
        raise ValueError(
            f"A d×d matrix with d = {d:,} is past the limit of {LARGEST_ORDER:,}. "
            "score, score_samples and hotelling_t2 form no such matrix."
        )


def require_streamable_width(d: int) -> None:
    if d > LARGEST_ORDER:
        raise ValueError(
            f"Data that is read once needs a d×d matrix, and d = {d:,} is past the "
            f"limit of {LARGEST_ORDER:,}. Call fit on an array, a memmap or a sparse "
            'matrix with an int n_components: its "gram_eigh" and "krylov" routes '
            "form no such matrix."
        )
