"""Moments that outlast their rows, on a device without float64.

A float32 scatter cannot hold a deviation below a thousandth of the largest. Such
moments keep a square root while they are on the device, and are merged on the host.
"""

from __future__ import annotations

from dataclasses import replace

from .._platform.host import host_float64
from .._platform.tracing import surely
from .arithmetic import diagonal, divide, two_sum
from .covariance import Covariance
from .dense import by_eigh
from .moments import Moments
from .precision import FLOAT32_EPSILON, REPEATED_ERROR, precision_for
from .root import square_root
from .settings import Settings
from .source import Source
from .standardise import standardise


def lasting(source: Source, moments: Moments, settings: Settings) -> Moments:
    backend = source.backend
    if backend.has_float64 or moments.scatter is None:
        return moments
    data = standardise(moments, replace(settings, center=True, scale=True))
    precision = precision_for(backend, source.dtype, backend.wide)
    operator = Covariance(source, precision, data)
    values, vectors = by_eigh(operator).pairs
    if surely(values > REPEATED_ERROR * FLOAT32_EPSILON / precision.relative):
        return moments
    root = divide(square_root(operator, vectors), data.factor)
    return moments._replace(root=root, coarse_squares=0 * moments.squares)


def on_host(moments: Moments) -> Moments:
    """In float64, where a scatter does as well as a root."""
    moments = moments.map(host_float64)
    mean, mean_low = two_sum(moments.mean, moments.mean_low)
    moments = moments._replace(mean=mean, mean_low=mean_low)
    if moments.root is None:
        return moments
    scatter = moments.root.mT @ moments.root
    return moments._replace(squares=diagonal(scatter) + 0, scatter=scatter, root=None)
