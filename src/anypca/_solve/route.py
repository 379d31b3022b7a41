"""The cost model, which picks the cheapest route for a shape, k, type and device.

A dense route forms the covariance or the Gram matrix and calls `eigh`. The Krylov route
iterates, either on that matrix or matrix-free, on the data itself.
"""

from __future__ import annotations

from typing import NamedTuple

from .settings import Settings

# A dense route forms no matrix of a higher order. This one takes 3.2 GB in float64, and
# `eigh` holds about five of that size.
MAX_ORDER = 20_000

# Costs are counted in float32 operations at the speed of a large matrix product. The
# constants are measured ratios of times on a CPU, and estimates for a GPU.
EIGH = 20.0  # `eigh` costs this times the order cubed.
# This is the cost per operation of a product with a thin block of vectors.
THIN_PRODUCT = 1.5
MATRIX_READ = 8  # Reading the explicit matrix costs as much as this many more vectors.
# This is the cost per operation of a sparse matrix times a block.
SPARSE_PRODUCT = 12.0
# A sparse XᵀX costs this for each pair of stored values that share a row.
SPARSE_SQUARE = 150.0
# This is the overhead of one Krylov step, in calls and synchronisations.
STEP_CPU, STEP_GPU = 1e8, 3e10

# From this many vectors on, a sparse product costs about the same for each. A narrow
# block needs fewer vectors in all, so it is no wider unless each pass reads a file.
SPARSE_BLOCK = 16

USUAL_STEPS = 9  # A decaying spectrum takes this many steps to reach float32 accuracy.
PATIENT_STEPS = 24  # This many are allowed when the user asked for Krylov by name.
LAST_RESORT_STEPS = 2000  # This many are allowed when no dense route could take over.


class Route(NamedTuple):
    """The cost model's choice."""

    gram: bool  # The operator is the n×n Gram matrix, and not the d×d covariance.
    dense_fits: bool
    n_pairs: int = 0  # Krylov finds this many eigenpairs. 0 means `eigh` alone.
    block: int = 0  # Each product takes this many vectors.
    matrix_free: bool = False  # Krylov multiplies by the data, and forms no matrix.
    max_steps: int = 0


def choose_route(
    n: int,
    d: int,
    settings: Settings,
    float64: bool,
    is_gpu: bool,
    density: float | None = None,
    explicit: bool = False,
    in_memory: bool = True,
    has_whole_columns: bool = True,
    costs: tuple[float, float] = (1.0, 1.0),
) -> Route:
    """Return the cheapest route.

    `explicit` says that the covariance matrix is formed anyway, so that it costs
    nothing more. `density` is the share of stored values in sparse data. `costs` are
    those of `precision.product_costs`.
    """
    solver, k = settings.svd_solver, settings.n_components
    named_side = solver in ("covariance_eigh", "gram_eigh")
    gram = solver == "gram_eigh" if named_side else d > n and has_whole_columns and not explicit
    order, length = (n, d) if gram else (d, n)
    dense = Route(gram, dense_fits=order <= MAX_ORDER)

    n_pairs = _pair_count(k, settings.n_oversamples) if isinstance(k, int) else 0
    alone = not (settings.batched or settings.differentiable)
    if not (solver in ("auto", "krylov") and alone and 0 < 4 * n_pairs <= order):
        # Krylov does not apply, so only a dense route is left.
        if not dense.dense_fits:
            raise ValueError(_too_large(n, d, order, settings))
        return dense

    (cost_factor, forming_factor), block = costs, n_pairs
    forming = forming_factor * length * order**2
    # `by_data` and `by_matrix` are the costs of one product with a block.
    by_data = 4 * cost_factor * THIN_PRODUCT * length * order * block
    if density is not None:
        block = n_pairs if is_gpu else min(n_pairs, SPARSE_BLOCK * (1 if in_memory else 2))
        forming = min(2 * length * order**2, SPARSE_SQUARE * density**2 * length * order**2)
        by_data = 4 * cost_factor * SPARSE_PRODUCT * density * length * order * block
    by_matrix = 4 * order**2 * (n_pairs + MATRIX_READ)
    # A narrower block takes more steps, but fewer vectors in all.
    usual = USUAL_STEPS * (1.5 if float64 else 1)
    steps = usual * (1 + n_pairs / block) / 2

    def overhead(block: int, steps: float) -> float:
        """Estimate a step's cost beyond its product: orthogonalising and checking."""
        basis = steps * block
        calls = STEP_GPU if is_gpu else STEP_CPU
        return 16 * order * basis * block + 2 * EIGH * basis**3 / steps + calls

    if not dense.dense_fits:
        return Route(gram, False, n_pairs, block, True, LAST_RESORT_STEPS * n_pairs // block)
    matrix_free = not explicit and steps * by_data < forming + usual * by_matrix
    if not matrix_free:
        block, steps = n_pairs, usual
    step = overhead(block, steps) + (by_data if matrix_free else by_matrix)
    # This many Krylov steps cost as much as the dense route.
    affordable = (EIGH * order**3 + (forming if matrix_free else 0)) / step
    if solver == "krylov":
        max_steps = max(affordable, PATIENT_STEPS * n_pairs / block)
    elif affordable < steps:
        return dense
    else:  # Steps before a handover are wasted, so go on only while well ahead.
        max_steps = max(affordable / 2, 1.5 * steps) if block == n_pairs else affordable
    return Route(gram, True, n_pairs, block, matrix_free, int(max_steps))


def _pair_count(k: int, oversamples: int) -> int:
    """Add the oversampling to k, and round to a multiple of 8, which is fastest."""
    return max(16, (k + max(oversamples, 4)) // 8 * 8, (k + 11) // 8 * 8)


def _too_large(n: int, d: int, order: int, settings: Settings) -> str:
    if min(n, d) <= MAX_ORDER:
        advice = f'svd_solver="auto" would use a matrix of order {min(n, d):,}'
    else:
        advice = (
            'Ask for a few components with an int n_components and svd_solver="auto" '
            'or "krylov" (not batched or differentiable), which forms no such matrix'
        )
    return (
        f"{n:,}×{d:,} data with n_components={settings.n_components!r} and "
        f"svd_solver={settings.svd_solver!r} needs a {order:,}×{order:,} matrix; the "
        f"limit is {MAX_ORDER:,}×{MAX_ORDER:,}. {advice}."
    )


def require_square_fits(d: int) -> None:
    if d > MAX_ORDER:
        raise ValueError(
            f"A d×d matrix with d = {d:,} is past the limit of {MAX_ORDER:,}. "
            "score, score_samples and hotelling_t2 form no such matrix."
        )


def require_streamable_width(d: int) -> None:
    if d > MAX_ORDER:
        raise ValueError(
            f"Data that is read once needs a d×d matrix, and d = {d:,} is past the "
            f"limit of {MAX_ORDER:,}. Call fit on an array, a memmap or a sparse "
            'matrix with an int n_components: its "gram_eigh" and "krylov" routes '
            "form no such matrix."
        )
