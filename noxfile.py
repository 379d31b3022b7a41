"""A bare `nox` runs every check. `nox -l` lists the entries."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))
from tests import total  # noqa: E402
from tests.emulated_cupy import why_unavailable as why_no_emulator  # noqa: E402

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")

# The checks share one environment, and each adds to it what it needs.
SHARED = ROOT / ".nox" / "shared"
PYTHON = SHARED / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
check = partial(nox.session, venv_backend="none")
installed = set()

ENV = {
    # Two test processes that each thread their products would fight over the cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # pip compiles nothing, so Python must keep what it compiles on import.
    "PYTHONDONTWRITEBYTECODE": None,
    # JAX's time goes on many small programs, which by default it does not keep.
    "JAX_COMPILATION_CACHE_DIR": str(ROOT / ".nox" / "jax-cache"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
}
PARALLEL = ["-n", "auto", "--dist", "worksteal"]
MAIN_PATH, NOT_SLOW = ["-m", "main_path"], ["-m", "not slow"]
AND_ARITHMETIC = ["-m", "main_path or arithmetic"]
ON_PANDAS = [f"tests/test_{name}.py" for name in ("frames", "labels", "rereading", "xarray")]
STRICT = "array-api-strict>=2.6"


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


def install(session, *packages):
    """Add to the shared environment whatever this run has not yet asked pip for."""
    if not PYTHON.exists():
        session.run(sys.executable, "-m", "venv", "--clear", SHARED)
    if missing := [package for package in packages if package not in installed]:
        pip = [PYTHON, "-m", "pip", "install", "--no-compile"]
        session.run_install(*pip, *missing, env=ENV, silent=True)
        installed.update(missing)


def run(session, module, *arguments, **env):
    session.run(PYTHON, "-m", module, *arguments, env=ENV | env)


def pytest_command():
    """Skipped tests are listed once, with the total."""
    return ["pytest", "-q", "-rfE", *PARALLEL, f"--junitxml={total.next_report()}"]


def conform(session, packages, backend, *options, **env):
    install(session, "-e.", *group("conformance"), *packages)
    command = [*pytest_command(), "conformance", "--backend", backend]
    run(session, *command, *options, *session.posargs, **env)


def pytest(session, *arguments):
    """In a session's own environment."""
    command = ["python", "-m", *pytest_command(), *arguments, *session.posargs]
    session.run(*command, env=ENV)


def asked_by_name(session):
    words = " ".join([*sys.argv, os.environ.get("NOXSESSION", "")])
    return session.name.split("(")[0] in re.split(r"[\s,=(]", words)


def unless_named(session, *options):
    """These options keep a bare `nox` short."""
    return [] if asked_by_name(session) else list(options)


@cache
def quick_xla(*more):
    """Flags that halve compile time, tried first: XLA aborts on an unknown one."""
    flags = " ".join(
        [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_use_fusion_emitters=false", *more]
    )
    env = {"XLA_FLAGS": flags.strip()}
    probe = [PYTHON, "-c", "import jax; jax.devices()"]
    found = subprocess.run(probe, env=os.environ | env, capture_output=True)
    return env if found.returncode == 0 else {}


def cuda_release(session):
    """The CUDA major version. Without a GPU, skip, or fail if asked by name."""
    if shutil.which("nvidia-smi"):
        found = subprocess.run(["nvidia-smi"], capture_output=True, text=True)
        if found.returncode == 0:
            return 12 if "CUDA Version: 12" in found.stdout else 13
    stop = session.error if asked_by_name(session) else session.skip
    return stop("no NVIDIA GPU was found")


def cupy_for_this_gpu(session):
    return PROJECT["project"]["optional-dependencies"][f"cuda{cuda_release(session)}"][0]


@check
def lint(session):
    """ruff, on all code."""
    install(session, "ruff")
    run(session, "ruff", "check", ".")
    run(session, "ruff", "format", "--check", ".")


@check
def types(session):
    """mypy, on the source."""
    install(session, "-e.", "mypy")
    run(session, "mypy")


@check
def numpy(session):
    """The conformance suite on numpy."""
    conform(session, [STRICT], "numpy")


@check
def torch(session):
    """The conformance suite on torch's CPU."""
    conform(session, group("torch"), "torch")


@check(name="torch-cuda")
def torch_cuda(session):
    """The conformance suite on torch with CUDA."""
    cuda_release(session)
    conform(session, group("torch"), "torch", "--device", "cuda", "-n", "0")


STAND_INS = {
    "consumer": ["--device", "cuda:1"],
    "tf32": ["--device", "cuda:1", "--tf32", "hidden"],
    "data-centre": ["--device", "cuda:1", "--card", "data-centre", "--tf32", "flag"],
    "mps": ["--device", "mps"],
}


@check(name="stand-in")
@nox.parametrize("kind", [nox.param(kind, id=kind) for kind in STAND_INS])
def stand_in(session, kind):
    """Part of the suite on an imitation of a GPU. By name, all of it."""
    part = unless_named(session, *AND_ARITHMETIC)
    conform(session, group("torch"), "torch", "--stand-in", *STAND_INS[kind], *part)


@check
def cupy(session):
    """The conformance suite on CuPy."""
    conform(session, [cupy_for_this_gpu(session)], "cupy", "-n", "0")


@nox.session(name="cupy-emulated")
def cupy_emulated(session):
    """The main path on real CuPy over an emulator of two GPUs. By name, the suite."""
    if reason := why_no_emulator():
        required = asked_by_name(session) or os.environ.get("REQUIRE_EMULATOR")
        (session.error if required else session.skip)(reason)
    # Other libraries look for CuPy, so it stays out of the shared environment.
    session.install("--no-compile", "-e.", *group("conformance", "emulator"))
    emulated = partial(pytest, session, "-p", "tests.emulated_cupy.plugin")
    emulated("tests/emulated_cupy", *unless_named(session, *NOT_SLOW))
    part = unless_named(session, *MAIN_PATH)
    # Device 0 is the current one, and a consumer card. Device 1 has fast float64.
    for device in ("0", "1"):
        emulated("conformance", "--backend", "cupy", "--device", device, *part)


@check
@nox.parametrize("x64", ["0", "1"], ids=["float32", "float64"])
def jax(session, x64):
    """The main path on JAX, with and without float64. By name, the whole suite."""
    as_on_a_gpu = ["--fold-casts"] * (x64 == "1")
    if asked_by_name(session):
        conform(session, ["jax"], "jax", *as_on_a_gpu, JAX_ENABLE_X64=x64)
    else:
        install(session, "jax")
        options = [*as_on_a_gpu, *MAIN_PATH]
        # Without float64, the optimiser stays on, since it can spoil sums in two floats.
        xla = quick_xla(*["--xla_backend_optimization_level=0"] * (x64 == "1"))
        conform(session, [], "jax", *options, JAX_ENABLE_X64=x64, **xla)


# On its "no_x64" device, array-api-strict 2.6's own argsort and argmax raise.
@check
@nox.parametrize(
    "device", [nox.param(d, id=d) for d in ["no_float64", "CPU_DEVICE", "device1", "device2"]]
)
def strict(session, device):
    """array-api-strict. With float64 only a part of the suite, unless asked by name."""
    part = AND_ARITHMETIC if device == "CPU_DEVICE" else MAIN_PATH
    part = [] if device == "no_float64" else unless_named(session, *part)
    conform(session, [STRICT], "array_api_strict", "--device", device, *part)


@check
def tests(session):
    """Integrations, examples and the code in the docs."""
    install(session, "-e.", *group("tests"))
    xla = {} if asked_by_name(session) else quick_xla()
    part = unless_named(session, *NOT_SLOW, *(f"--ignore={path}" for path in ON_PANDAS))
    run(session, *pytest_command(), "tests", *part, *session.posargs, **xla)


@check
@nox.parametrize("major", [nox.param(major, id=str(major)) for major in (2, 3)])
def pandas(session, major):
    """The tests of frames and labels on pandas 3. By name, also on pandas 2."""
    if major == 2 and not asked_by_name(session):
        session.skip("a bare nox runs these tests on pandas 3")
    install(session, "-e.", *group("tests"))
    # anndata holds the shared environment below pandas 3, so each release has a folder of its own.
    folder = ROOT / ".nox" / f"pandas-{major}"
    if not folder.exists():
        pip = [PYTHON, "-m", "pip", "install", "--no-compile", "--no-deps", "--target", folder]
        session.run_install(*pip, f"pandas=={major}.*", env=ENV, silent=True)
    run(session, *pytest_command(), *ON_PANDAS, *session.posargs, PYTHONPATH=str(folder))


@check
def docs(session):
    """Build the manual into docs/_build, with warnings as errors."""
    install(session, "-e.", *group("docs"))
    run(session, "sphinx", "-q", "-E", "-W", "docs", "docs/_build")


@nox.session(reuse_venv=False)
def wheel(session):
    """Fit outside the checkout, with nothing but a built wheel, then a git install."""
    folder = Path(session.create_tmp()).resolve()
    session.run("pip", "wheel", "-q", "--no-deps", "-w", folder, ".", silent=True)
    sources = [max(folder.glob("*.whl"), key=os.path.getmtime)]
    sources += [f"git+{ROOT.as_uri()}"] * (ROOT / ".git").exists()
    session.chdir(folder)
    for source in sources:
        session.install("--no-compile", source)
        session.run("python", "-I", ROOT / "tests" / "bare_install.py")
        session.run("pip", "uninstall", "-q", "-y", "anypca", silent=True)


@nox.session(default=False)
def oldest(session):
    """The main path and the integrations on the lower bounds in pyproject.toml."""
    extras = PROJECT["project"]["optional-dependencies"]
    bounds = [*PROJECT["project"]["dependencies"]]
    bounds += [x for name in extras if not name.startswith("cuda") for x in extras[name]]
    pins = {bound.replace(">=", "==") for bound in bounds}
    # The first pandas for numpy 2, since an old Dask does not know the newest.
    others = [*group("conformance"), STRICT, "pandas==2.2.2", "polars", "pyarrow"]
    others += ["dask[dataframe,distributed]", "h5py", "zarr", "xarray"]
    session.install("--no-compile", "-e.", *pins, *others)
    for backend in ("numpy", "torch"):
        pytest(session, "conformance", "--backend", backend, *MAIN_PATH)
    users = ["dask", "frames", "plot", "sparse", "threads", "torch"]
    # Old releases call what the newest of their own dependencies have deprecated.
    lenient = ["-W", "ignore::DeprecationWarning"]
    pytest(session, *lenient, *(f"tests/test_{name}.py" for name in users))


@nox.session(default=False)
def iris(session):
    """Run the iris example."""
    session.install("-e", ".[plot]", "scikit-learn")
    if "torch" in session.posargs:
        session.install(*group("torch"))
    if "jax" in session.posargs:
        session.install("jax")
    session.run("python", "docs/examples/pca_iris.py", *session.posargs)


@nox.session(default=False)
def bench(session):
    """Time, error and memory beside the peers. Try `-- --help`."""
    session.install("-e", ".", *group("bench"))
    if "cupy" in session.posargs:
        session.install(cupy_for_this_gpu(session))
    elif not why_no_emulator():
        session.install(*group("emulator"))
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session(default=False)
def gpu(session):
    """Install what the GPU report needs, and run it. Try `-- --help`."""
    libraries = [cupy_for_this_gpu(session), f"jax[cuda{cuda_release(session)}]"]
    session.install("-e", ".", *libraries, *group("conformance", "torch"))
    session.run("python", "-m", "tests.gpu_report", *session.posargs)
