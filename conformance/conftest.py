import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("conformance.oracle", "conformance.library")

from .library import Library  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--backend", default="numpy", help="an importable array module")
    parser.addoption("--device", default=None, help="a device of that module")
    parser.addoption("--stand-in", action="store_true", help="imitate torch's device")
    parser.addoption("--card", default="consumer", choices=["consumer", "data-centre"])
    parser.addoption("--tf32", choices=["flag", "hidden"], help="for the stand-in")
    parser.addoption("--fold-casts", action="store_true", help="as JAX does on a GPU")


@pytest.fixture(scope="session")
def lib(request):
    """The backend under test. One that was asked for and is missing is an error."""
    backend, device = map(request.config.getoption, ("--backend", "--device"))
    with ExitStack() as stack:
        if request.config.getoption("--stand-in"):
            from .stand_in import StandIn

            kind = map(request.config.getoption, ("--card", "--tf32"))
            stack.enter_context(StandIn(device, *kind))
        if request.config.getoption("--fold-casts"):
            from .folded_casts import folding_casts

            stack.enter_context(folding_casts())
        yield Library(backend, device, bool(request.config.getoption("--tf32")))


@pytest.fixture(autouse=True)
def room_for_compiled_programs():
    """JAX's programs each take memory maps, of which Linux gives a process 65,530."""
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_text().count("\n") > 30_000:
        sys.modules["jax"].clear_caches()


@pytest.fixture(scope="session", params=[np.float32, np.float64])
def dtype(request, lib):
    if request.param is np.float64 and not lib.has_float64:
        pytest.skip("the device has no float64")
    return request.param


@pytest.fixture(scope="session")
def float64(lib):
    if not lib.has_float64:
        pytest.skip("the device has no float64")
    return np.float64


@pytest.fixture(scope="session")
def widest(lib):
    return np.float64 if lib.has_float64 else np.float32
