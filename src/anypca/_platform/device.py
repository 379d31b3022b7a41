"""What a device's arithmetic is like. `_solve/precision.py` decides what to do.

Nothing here is timed, so that a fit takes the same steps every time.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from .backend import NUMPY, Backend, torch_is_before
from .context import computing_on
from .host import move
from .tracing import outside_any_trace

# These are the significant bits of a float32, and those that TF32 keeps of it.
FLOAT32_BITS, TF32_BITS = 24, 11

# NVIDIA's cards of these compute capabilities multiply float64 about as fast as
# float32. The others, and the few cards named here, take 32 to 64 times as long.
FAST_CAPABILITIES = ("6.0", "7.0", "8.0", "9.0", "10.0")
SLOW_NAMES = re.compile(r"\bH(20|800)(?!\d)")

# A smaller product might not be sent to the tensor cores at all.
PROBE_ORDER = 256

probed: dict[Hashable, int] = {}


def has_fast_float64(backend: Backend) -> bool:
    """Tell whether this is a card of the A100 and H100 kind. An unknown one is not."""
    if not (backend.is_gpu and backend.has_float64):
        return False
    try:
        name, capability = map(str, _card(backend))
    except Exception:  # Each library and driver fails in a way of its own.
        return False
    # AMD's cards report numbers of their own as a capability.
    is_nvidia = name.startswith(("NVIDIA", "Tesla", "Quadro", "GRID", "A100"))
    return is_nvidia and capability in FAST_CAPABILITIES and not SLOW_NAMES.search(name)


def _card(backend: Backend) -> tuple[str, str]:
    """Return the card's name and its compute capability."""
    library = sys.modules[backend.library]
    if backend.library == "torch":
        card = getattr(library, backend.device.type).get_device_properties(backend.device)
        return card.name, f"{card.major}.{card.minor}"
    if backend.library == "cupy":
        return _cupy_card(backend.device.id)
    card = backend.device or library.devices()[0]
    return card.device_kind, card.compute_capability


@cache
def _cupy_card(number: int) -> tuple[str, str]:
    """Ask only once, since CUDA takes milliseconds to list a card's properties."""
    card = sys.modules["cupy"].cuda.runtime.getDeviceProperties(number)
    return card["name"].decode(), f"{card['major']}.{card['minor']}"


def free_bytes(backend: Backend) -> float:
    """Return how much a GPU could still allocate, or infinity where that is not known."""
    library: Any = sys.modules.get(backend.library)
    if backend.library == "cupy":
        return float(backend.device.mem_info[0] + library.get_default_memory_pool().free_bytes())
    try:
        own, device = getattr(library, backend.device.type), backend.device
        cached = own.memory_reserved(device) - own.memory_allocated(device)
        return float(own.mem_get_info(device)[0] + cached)
    except (AttributeError, AssertionError):  # torch asserts that it was built for the device.
        return math.inf


def sparse_slowness(backend: Backend) -> float:
    """Return how many times as long as torch's its sparse products took on an H100."""
    return 6.0 if backend.library == "cupy" else 1.0


def operand_bits(backend: Backend) -> int:
    """Return how many significant bits a float32 product keeps of its operands.

    Flags do not tell: NVIDIA_TF32_OVERRIDE turns TF32 on without one, and most CPUs
    ignore theirs. So a product is tried, once for each state of the flags.
    """
    if backend is NUMPY or not (backend.is_gpu or backend.library == "torch"):
        return FLOAT32_BITS
    flags, allow_tf32 = _flags(backend)
    if (key := (str(backend), flags)) not in probed:
        probed[key] = _probed_bits(backend)
    # cuBLAS chooses a kernel for each shape, so the probe's may not be like the others.
    return min(probed[key], TF32_BITS) if allow_tf32 else probed[key]


def _probed_bits(backend: Backend) -> int:
    """Count the numbers 1 + 2⁻ⁱ that come through a product unchanged."""
    values = np.zeros((PROBE_ORDER, PROBE_ORDER))
    values[:FLOAT32_BITS, 0] = 1 + 0.5 ** np.arange(FLOAT32_BITS)
    with computing_on(backend), outside_any_trace(backend):
        xp = backend.xp
        left = move(values, backend, xp.float32)
        unchanged = (left @ xp.ones_like(left) == left)[:FLOAT32_BITS, 0]
        return int(float(xp.count_nonzero(unchanged)))


def _flags(backend: Backend) -> tuple[Hashable, bool]:
    """Return the settings that bear on products, and whether they ask cuBLAS for TF32.

    They are process-wide, so they are read and never changed.
    """
    if backend.library == "cupy":
        # This also follows CUPY_TF32, which CuPy reads when it is imported.
        core = sys.modules["cupy"]._core
        kind = core.get_compute_type(np.float32)
        return kind, kind == core._routines_linalg.COMPUTE_TYPE_TF32
    if backend.library != "torch":
        return None, False
    torch: Any = sys.modules["torch"]
    place, engines = backend.device.type, torch.backends
    # From 2.9 on, CUDA and the CPU each have a flag of their own.
    if torch_is_before("2.9"):
        flag = torch.get_float32_matmul_precision()
    else:
        flag = (engines.cuda if place == "cuda" else engines.mkldnn).matmul.fp32_precision
    intel_flag = place == "xpu" and getattr(engines.mkldnn, "allow_tf32", None)
    lowered = flag not in ("highest", "ieee", "none")
    return (flag, intel_flag), lowered and place == "cuda"
