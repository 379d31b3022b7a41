"""The real CuPy wheel on a CPU, with two devices. See docs/development.md."""

import ctypes
import os
import platform
import shutil
import sys
from functools import cache
from typing import NamedTuple

from . import compiler


class Counts(NamedTuple):
    """Since the start. Each copy to the host waits for the device to finish."""

    launches: int
    waits: int


def why_unavailable():
    """What this machine lacks, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the emulator runs on x86-64 Linux only"
    return None if shutil.which("g++") else "the emulator needs g++"


def start():
    """Put the emulator under CuPy, which nothing may have imported yet."""
    if "cupy" in sys.modules:
        raise RuntimeError("Start the emulator before anything imports CuPy.")
    # CUB's kernels need a real CUDA compiler. Without it, CuPy uses its own.
    os.environ.update(CUPY_ACCELERATORS="", CUDA_PATH=str(compiler.HERE))
    _redirect_cuda_calls()

    import cuda.pathfinder

    from . import libraries

    cuda.pathfinder.find_nvidia_header_directory = lambda *_, **__: compiler.INCLUDE
    libraries.install()

    import cupy

    cupy.cuda.compiler._compile_module_with_cache = compiler.compile_module


def counts():
    return Counts(*(ctypes.c_long.in_dll(_runtime(), x).value for x in Counts._fields))


@cache
def _runtime():
    # Compiled kernels look up the runtime's symbols, so these must be global.
    return ctypes.CDLL(str(compiler.runtime_library()), ctypes.RTLD_GLOBAL)


def _redirect_cuda_calls():
    """CuPy calls CUDA through Cython's tables of function pointers. Refill those."""
    from cuda.bindings import cydriver, cyruntime

    set_pointer = ctypes.pythonapi.PyCapsule_SetPointer
    set_pointer.argtypes = [ctypes.py_object, ctypes.c_void_p]
    for module in (cyruntime, cydriver):
        for name, capsule in module.__pyx_capi__.items():
            function = getattr(_runtime(), name, _runtime().succeed)
            set_pointer(capsule, ctypes.cast(function, ctypes.c_void_p))
