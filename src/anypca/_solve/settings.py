"""The parameters that the solver takes, after they were checked. `PCA` documents each one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Rule: TypeAlias = Literal["mle", "gavish-donoho", "parallel"]
Whiten: TypeAlias = bool | Literal["zca"]

# Up to this width, `fit` keeps its d×d moments so that a stream can go on from them.
MAX_KEPT_MOMENTS_WIDTH = 256
# Parallel analysis solves at least 20 matrices of order min(n, d), so that is limited.
MAX_PARALLEL_ORDER = 5000


@dataclass(frozen=True)
class Settings:
    n_components: int | float | Rule | None
    center: bool = True
    scale: bool = False
    batched: bool = False
    whiten: Whiten = False
    whiten_ridge: float = 0.0
    differentiable: bool = False
    svd_solver: str = "auto"
    tol: float = 0.0
    n_oversamples: int = 10
    # The seed changes no result beyond the stated accuracy.
    seed: int = field(default=0, compare=False)

    def keeps_moments(self, n: int, d: int) -> bool:
        return not (self.batched or self.differentiable) and d <= min(n, MAX_KEPT_MOMENTS_WIDTH)

    def rows_needed(self, d: int) -> int:
        if self.n_components == "mle":
            return max(2, d)
        return max(2, self.n_components) if isinstance(self.n_components, int) else 2

    def advice_on_count(self) -> str:
        return "None keeps all the components."

    def require_fittable(self, n: int, d: int) -> None:
        """Check the number of components against n rows of positive weight."""
        k = self.n_components
        if n < 2:
            raise ValueError(
                f"X has {n} sample(s) of positive weight, and a variance needs at "
                "least 2 rows. To collect rows one at a time, use partial_fit."
            )
        if isinstance(k, int) and k > min(n, d):
            raise ValueError(
                f"n_components must be between 0 and min(n_samples={n}, n_features={d}); got {k}. "
                + self.advice_on_count()
            )
        if k == "mle" and n < d:
            raise ValueError(
                "n_components='mle' needs at least as many rows as columns; X is "
                f"{n}×{d}. Use 'gavish-donoho', which takes any shape."
            )
        if k == "parallel" and min(n, d) > MAX_PARALLEL_ORDER:
            raise ValueError(
                f"n_components='parallel' has a limit of {MAX_PARALLEL_ORDER:,} "
                f"for min(n, d); X is {n:,}×{d:,}. Use 'gavish-donoho'."
            )
