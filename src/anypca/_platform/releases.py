"""The releases of optional libraries that some features need."""

from __future__ import annotations

from importlib.metadata import version

# Each is the first release that has what the feature calls.
NEEDED = {
    "anndata": ("0.11", "A backed sparse matrix"),
    "pandas": ("2.2", "Loading labels that are periods"),
    "polars": ("1.34", "Reading a LazyFrame in batches"),
    "scikit-learn": ("1.6", "Asking an estimator for its tags"),
    "xarray": ("2024.7", "A DataArray of other variables"),
}


def too_old(library: str) -> ImportError:
    """Return the error for a library that lacks what its feature calls."""
    needed, feature = NEEDED[library]
    return ImportError(
        f"{feature} needs {library} {needed} or later, and this is {version(library)}."
    )
