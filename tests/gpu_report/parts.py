"""What the report runs, on a GPU or on the imitations of one."""

import os
import sys
from importlib.util import find_spec
from typing import NamedTuple


class Part(NamedTuple):
    summary: str
    command: list
    env: dict


class Target(NamedTuple):
    """How the suite and the benchmark reach one library's GPU."""

    suite: list  # options of pytest
    place: str  # a key of the benchmark's PLACES
    env: dict


# Left to itself, JAX would fall back on the CPU, and take most of a GPU's memory.
JAX_ON_A_GPU = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
TORCH = ["--backend", "torch", "--device", "cuda"]
REAL = {
    "torch": Target(TORCH, "torch-cuda", {}),
    "cupy": Target(["--backend", "cupy"], "cupy", {}),
    "jax": Target(["--backend", "jax"], "jax-cuda", JAX_ON_A_GPU),
}
IMITATED = {
    "torch": Target([*TORCH, "--stand-in"], "stand-in", {}),
    "cupy": Target(["-p", "tests.emulated_cupy.plugin", "--backend", "cupy"], "cupy-emulated", {}),
    "jax": Target(["--backend", "jax", "--fold-casts"], "jax", {"JAX_PLATFORMS": "cpu"}),
}

MAIN_PATH = ["conformance", "-m", "main_path"]
ROUNDING = ["conformance", "-m", "arithmetic"]
THE_REST = ["conformance", "-m", "not (main_path or arithmetic)"]
# With this set, NVIDIA's libraries use TF32 though no flag of torch's shows it.
HIDDEN_TF32 = {"NVIDIA_TF32_OVERRIDE": "1"}
DISPATCH = {"SCIPY_ARRAY_API": "1"}  # scikit-learn needs it to compute on the device.
# Each worker would start a thread for every core, and any plugin's warning would be an error.
FOR_PYTEST = {"OMP_NUM_THREADS": "2", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def parts(rehearsing=False, selected=""):
    """The parts by name, the most telling first. `selected` is pytest's -k."""
    targets = IMITATED if rehearsing else REAL
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-summary"]
    pytest += ["-p", "tests.gpu_report.plugin", "-p", "no:cacheprovider"]
    pytest += ["-o", "faulthandler_timeout=100", "-k", selected]
    if find_spec("xdist"):
        workers = min((os.cpu_count() or 1) // 2, 6)
        pytest += ["-p", "xdist", "-n", str(workers if workers > 1 else 0)]

    def suite(summary, library, tests, **env):
        options, _, own = targets[library]
        return Part(summary, [*pytest, *options, *tests], FOR_PYTEST | own | env)

    def timed(summary, library, *jobs, **more):
        _, place, env = targets[library]
        env = env | more
        module = [sys.executable, "-m", "tests.gpu_report.timings"]
        return Part(summary, [*module, place, *jobs, *["--small"] * rehearsing], env)

    jobs, x64 = ("fit", "stream", "transform", "stack"), {"JAX_ENABLE_X64": "1"}
    return {
        "torch": suite("the main path on torch", "torch", MAIN_PATH),
        "cupy": suite("the main path on CuPy", "cupy", MAIN_PATH),
        "torch-times": timed("torch beside its peers", "torch", *jobs),
        "torch-sweep": timed("random shapes beside scikit-learn", "torch", "sweep", **DISPATCH),
        "torch-sparse": timed("sparse counts beside pca_lowrank", "torch", "sparse"),
        "torch-rounding": suite("hard float32 data on torch", "torch", ROUNDING),
        "torch-tf32": suite("the same under TF32", "torch", ROUNDING, **HIDDEN_TF32),
        "torch-orders": timed("the bare product and eigh on torch", "torch", "orders"),
        "jax": suite("the main path on JAX", "jax", MAIN_PATH),
        "jax-float64": suite("the same with float64", "jax", MAIN_PATH, **x64),
        "cupy-times": timed("CuPy beside its peers", "cupy", *jobs),
        "cupy-sparse": timed("sparse counts on CuPy", "cupy", "sparse"),
        "jax-times": timed("JAX beside its peers", "jax", *jobs),
        "cupy-rounding": suite("hard float32 data on CuPy", "cupy", ROUNDING),
        "torch-rest": suite("the rest of the suite on torch", "torch", THE_REST),
        "cupy-rest": suite("the rest of the suite on CuPy", "cupy", THE_REST),
        "jax-rounding": suite("hard float32 data on JAX", "jax", ROUNDING, **x64),
        "cupy-orders": timed("the bare product and eigh on CuPy", "cupy", "orders"),
        "jax-orders": timed("the bare product and eigh on JAX", "jax", "orders"),
    }
