"""Time, memory and synchronisations, on each kind of device."""

import ctypes
import gc
import re
import time
import warnings
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

import numpy as np

SECONDS_PER_ENTRY = 1.5


class Host:
    """numpy on the CPU. The other places override what differs."""

    name, on_gpu = "numpy", False

    def put(self, X):
        return X

    def get(self, x):
        return np.asarray(x)

    def wait(self):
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

    def synchronisations(self, call):
        return None


class Torch(Host):
    name, device = "torch", "cpu"

    def __init__(self):
        self.torch = import_module("torch")

    def put(self, X):
        return self.torch.asarray(X, device=self.device)

    def get(self, x):
        return np.asarray(x.cpu() if self.torch.is_tensor(x) else x)


class TorchCuda(Torch):
    name, device, on_gpu = "torch-cuda", "cuda", True

    def wait(self):
        self.torch.cuda.synchronize()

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

    name = "torch-cuda-tf32"

    @contextmanager
    def settings(self):
        self.torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            self.torch.set_float32_matmul_precision("highest")


class CuPy(Host):
    name, on_gpu = "cupy", True

    def __init__(self):
        self.cupy = import_module("cupy")

    def put(self, X):
        return self.cupy.asarray(X)

    def get(self, x):
        return self.cupy.asnumpy(x)

    def wait(self):
        self.cupy.cuda.Device().synchronize()

    def extra_bytes(self, call):
        pool = self.cupy.get_default_memory_pool()
        pool.free_all_blocks()
        before = pool.total_bytes()
        call()
        return pool.total_bytes() - before


PLACES = {place.name: place for place in (Host, Torch, TorchCuda, TorchCudaTF32, CuPy)}


def best_seconds(calls, place=None, repeats=1, turns=12):
    """The best time of each call. They take turns, so a busy moment hits all alike."""
    place, times = place or Host(), {name: [] for name in calls}
    for turn in range(turns):
        for name, call in calls.items():
            if sum(times[name]) > SECONDS_PER_ENTRY * (1 if turn > 2 else 2):
                continue
            time.sleep(0.1)  # the last call's idle threads spin for a while
            for _ in range(repeats):
                place.wait()
                start = time.perf_counter()
                call()
                place.wait()
                times[name].append(time.perf_counter() - start)
    return {name: min(seconds) for name, seconds in times.items()}
