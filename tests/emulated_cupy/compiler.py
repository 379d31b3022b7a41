"""g++ in the place of NVRTC, with a cache that parallel processes can share."""

import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
INCLUDE = str(HERE / "include")
CACHE = Path(os.environ.get("EMULATED_CUPY_CACHE", HERE.parents[1] / ".nox/kernels"))

# CuPy's kernels reinterpret pointers freely, and lean on NVRTC's lenience.
COMPILER = ["g++", "-std=c++17", "-O1", "-fPIC", "-pipe", "-w", "-fpermissive"]
COMPILER += ["-fno-strict-aliasing", "-ffp-contract=off", "-fcx-fortran-rules", f"-I{INCLUDE}"]

# Shared memory whose size CUDA takes at launch gets room for this many items.
SHARED_ITEMS = 4096


def runtime_library():
    sources = [HERE / "runtime.cpp", HERE / "launch.cpp"]
    return build("runtime.so", ["-shared", *sources])


def compile_module(source, options=(), **_):
    """CuPy's CUDA source as a module that it can launch kernels from."""
    import cupy

    source = _as_host_code(source)
    arguments = ["-shared", "-nostdlib", "-include", _prelude(), f"-I{_cupy_headers()}"]
    library = build(f"{_digest(source.encode())}.so", [*arguments, "-xc++", "-"], source)
    module = cupy.cuda.function.Module()
    module.load_file(str(library))
    return module


def _as_host_code(source):
    """Give each kernel an entry point, which runs it for every thread of a launch."""
    source = re.sub(r"extern (__shared__ [^;]*)\[\];", rf"\1[{SHARED_ITEMS}];", source)
    if "__sync" in source or "__shfl" in source:
        schedule = "run_interleaved"
    elif "CUPY_FOR" in source and "return;" not in source:
        # This loop covers all items with any number of threads, unless a thread leaves it early.
        schedule = "run_alone"
    else:
        schedule = "run_in_turn"
    for name in sorted(set(re.findall(r"__global__\s+void\s+(\w+)", source))):
        source += (
            f'\nextern "C" void launch_{name}(void** arguments) {{\n'
            f"  {schedule}([](void** each) {{ call({name}, each); }}, arguments);\n}}"
        )
    return source


@cache
def _prelude():
    """Precompiled, since parsing its headers would be most of each kernel's time."""
    header = build("prelude.h.gch", ["-xc++-header", HERE / "include/prelude.h"])
    return header.with_suffix("")


def build(name, arguments, source=None):
    """Compile unless the cache has it. A file appears there whole or not at all."""
    path = _folder() / name
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / name
            command = [*COMPILER, *arguments, "-o", draft]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                # No code under test catches this class.
                raise SystemError(f"The emulator cannot compile this:\n{done.stderr}")
            draft.replace(path)
    return path


@cache
def _folder():
    """Named after all that a compiled file depends on, apart from a kernel's source."""
    own = [x for x in HERE.rglob("*") if x.suffix in (".cpp", ".h", ".cuh")]
    files = [*sorted(own), Path(__file__), _cupy_headers().parents[1] / "_version.py"]
    compiler = subprocess.check_output([COMPILER[0], "--version"])
    folder = CACHE / _digest(b"".join([compiler, *(x.read_bytes() for x in files)]))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _cupy_headers():
    return Path(find_spec("cupy").origin).parent / "_core/include"


def _digest(content):
    return hashlib.sha256(content).hexdigest()[:32]
