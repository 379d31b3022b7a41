"""The optional libraries that some features need: their extras, and their releases."""

from __future__ import annotations

from importlib import import_module
from typing import Any

EXTRAS = {"matplotlib": "plot", "scipy": "stats", "torch": "torch", "tqdm": "progress"}

# Each is the first release that has what the feature calls.
NEEDED = {
    "anndata": ("0.11", "A backed sparse matrix"),
    "pandas": ("2.2", "Loading labels that are periods"),
    "polars": ("1.34", "Reading a LazyFrame in batches"),
    "scikit-learn": ("1.6", "Asking an estimator for its tags"),
    "xarray": ("2024.7", "A DataArray of other variables"),
}


def optional(module: str) -> Any:
    """Import a module of an optional library, or say how to install that."""
    library = module.partition(".")[0]
    try:
        import_module(library)
    except ModuleNotFoundError as error:
        raise not_installed(library) from error
    return import_module(module)


def not_installed(library: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"This needs {library}. Install it with `pip install {library}`, or with anypca's "
        f'extra: `pip install ".[{EXTRAS[library]}]"` in a clone.',
        name=library,
    )


def too_old(library: str) -> ImportError:
    """Return the error for a library that lacks what its feature calls."""
    from importlib.metadata import version  # This module is slow to import.

    needed, feature = NEEDED[library]
    return ImportError(
        f"{feature} needs {library} {needed} or later, and this is {version(library)}."
    )
