"""Time, memory and synchronisations, on each kind of device."""

import ctypes
import gc
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from .. import emulated_cupy

SECONDS_PER_ENTRY = 1.0


class Host:
    """numpy on the CPU. The other places override what differs."""

    name, on_gpu, has_float64 = "numpy", False, True
    has_tf32_flag = counts_waits = False

    def put(self, X):
        return X

    def get(self, x):
        return np.asarray(x)

    def in_half(self, X):
        return X.astype(np.float16)

    def wait(self, result=None):
        pass

    def settings(self):
        return nullcontext()

    def extra_bytes(self, call):
        """The rise in the process's peak resident memory, where Linux reports it."""
        if not Path("/proc/self/clear_refs").exists():
            return None

        def peak():
            status = Path("/proc/self/status").read_text()
            return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        call()
        return peak() - before


class Torch(Host):
    name, device = "torch", "cpu"

    def __init__(self):
        self.torch = import_module("torch")

    def put(self, X):
        return self.torch.asarray(X, device=self.device)

    def put_sparse(self, X):
        parts, options = map(self.put, (X.indptr, X.indices, X.data)), {"check_invariants": False}
        with warnings.catch_warnings(action="ignore"):  # that these tensors are in beta
            return self.torch.sparse_csr_tensor(*parts, X.shape, device=self.device, **options)

    def get(self, x):
        return np.asarray(x.cpu() if self.torch.is_tensor(x) else x)

    def in_half(self, X):
        return X.bfloat16()


class TorchCuda(Torch):
    name, device, on_gpu = "torch-cuda", "cuda", True
    has_tf32_flag = counts_waits = True

    def wait(self, result=None):
        self.torch.cuda.synchronize()

    @contextmanager
    def tf32(self):
        self.torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            self.torch.set_float32_matmul_precision("highest")

    def under_tf32(self, call):
        with self.tf32():
            return call()

    def extra_bytes(self, call):
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        call()
        return self.torch.cuda.max_memory_allocated() - before

    def synchronisations(self, call):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.torch.cuda.set_sync_debug_mode("warn")
            call()
            self.torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)


class TorchCudaTF32(TorchCuda):
    """As most training scripts leave it."""

    name, settings = "torch-cuda-tf32", TorchCuda.tf32


class TorchStandIn(TorchCuda):
    """Its times mean nothing."""

    name, wait, extra_bytes = "stand-in", Host.wait, Host.extra_bytes

    def settings(self):
        from conformance.stand_in import StandIn

        self.stand_in = StandIn(self.device)
        return self.stand_in

    def synchronisations(self, call):
        from conformance.stand_in import Work

        with Work(self.stand_in) as work:
            call()
        return work.host_reads


class CuPy(Host):
    name, on_gpu = "cupy", True

    def __init__(self):
        self.cupy = import_module("cupy")

    def put(self, X):
        return self.cupy.asarray(X)

    def put_sparse(self, X):
        return import_module("cupyx.scipy.sparse").csr_matrix(X)

    def get(self, x):
        return self.cupy.asnumpy(x)

    def wait(self, result=None):
        self.cupy.cuda.Device().synchronize()

    def extra_bytes(self, call):
        pool = self.cupy.get_default_memory_pool()
        pool.free_all_blocks()
        before = pool.total_bytes()
        call()
        return pool.total_bytes() - before


class EmulatedCuPy(CuPy):
    """Its times mean nothing."""

    name = "cupy-emulated"

    def __init__(self):
        emulated_cupy.start()
        super().__init__()


class Jax(Host):
    name, platform = "jax", "cpu"

    def __init__(self):
        self.jax = import_module("jax")
        self.has_float64 = self.jax.config.jax_enable_x64

    def put(self, X):
        return self.jax.device_put(X, self.jax.devices(self.platform)[0])

    def in_half(self, X):
        return X.astype(self.jax.numpy.bfloat16)

    def wait(self, result=None):
        self.jax.block_until_ready(result)


class JaxCuda(Jax):
    name, platform, on_gpu = "jax-cuda", "cuda", True


PLACES = {
    place.name: place
    for place in (
        *(Host, Torch, Jax),
        *(TorchCuda, TorchCudaTF32, CuPy, JaxCuda),
        *(TorchStandIn, EmulatedCuPy),
    )
}


def in_a_new_process(workload):
    """Return its results. Holes that other work left in the heap would raise its peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_results_of, workload).result()


def _results_of(workload):
    return list(workload())


def wait_until_idle():
    """The last call's idle threads spin for a count of clock cycles, and would take a core."""
    for _ in range(25):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return


def best_seconds(calls, place=None, repeats=1, turns=12):
    """The best time of each call. They take turns, so a busy moment hits all alike."""
    place, times = place or Host(), {name: [] for name in calls}
    for turn in range(turns):
        for name, call in calls.items():
            if sum(times[name]) > SECONDS_PER_ENTRY * (1 if turn > 2 else 2):
                continue
            wait_until_idle()
            for _ in range(repeats):
                place.wait()
                start = time.perf_counter()
                place.wait(call())
                times[name].append(time.perf_counter() - start)
    return {name: min(seconds) for name, seconds in times.items()}
