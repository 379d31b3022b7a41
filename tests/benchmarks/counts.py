"""Work that is counted and not timed: what a GPU would be sent, and JAX's programs.

Each limit is about today's count, and guards against a rise.
"""

import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np

from anypca import PCA
from anypca._platform.backend import backend_of
from anypca._platform.device import operand_bits
from conformance.datasets import like_activations

from .. import emulated_cupy
from ..processes import on_ranks
from .data import generate
from .workloads import Budget

CARDS = {
    "data-centre card": {"card": "data-centre"},
    "consumer card": {},
    "consumer card under TF32": {"tf32": "flag"},
}


def work_of(job, X, **kind):
    """The work of a job, on a device that has already been probed."""
    import torch

    from conformance.stand_in import StandIn, Work

    with StandIn("cuda:0", arithmetic=False, **kind) as stand_in:
        X = torch.asarray(X, device=stand_in.device)
        operand_bits(backend_of(X))
        with Work(stand_in) as work:
            job(X)
    return work


def float64_shares():
    def stream(X):
        return PCA().fit_batches(X.bfloat16().split(4096)).components_

    rows, stack = like_activations(100_000, 768), generate(300_000, 32)
    stack, all_of = stack.reshape(1500, 200, 32), "all components of 100,000×768"
    for name, job, X, tf32, limit in [
        (f"`fit`, {all_of}", PCA().fit, rows, None, 10),
        (f"a bfloat16 stream, {all_of}", stream, rows, None, 15),
        (f"`fit_transform` under TF32, {all_of}", PCA().fit_transform, rows, "flag", 10),
        ("a stack of 1,500 of 200×32", PCA(batched=True).fit, stack, None, 25),
    ]:
        work, name = work_of(job, X, tf32=tf32), f"Stand-in consumer card, {name}"
        yield Budget(name, 100 * work.float64_share, limit, "% of products in float64")
        bare = 2 * X.size * X.shape[-1]
        yield Budget(name, work.flops.total() / bare, 9.1, "times XᵀX in all products")


def stand_in():
    X = generate(100_000, 768)
    # `eigh` counts as one launch, though it takes hundreds, so a search has limits of its own.
    limits = [(60, 200, 11), (210, 360, 9.5), (210, 360, 60)]
    for (card, kind), (launches, in_a_search, moved) in zip(CARDS.items(), limits, strict=True):
        work = work_of(PCA(64, svd_solver="full").fit, X, **kind)
        name = f"Stand-in {card}, 100,000×768, k=64"
        yield Budget(f"{name}, by `eigh`", work.launches, launches, "launches")
        work = work_of(PCA(64).fit, X, **kind)
        yield Budget(name, work.launches, in_a_search, "launches")
        yield Budget(name, work.host_reads, 10, "host reads")
        yield Budget(name, work.bytes / X.nbytes, moved, "times X moved")

    X, card = generate(1797, 64), {"card": "data-centre"}
    for options, pca, limit in [
        ("k=10", PCA(10), 40),
        ("k=10, scaled and whitened", PCA(10, scale=True, whiten=True), 50),
        ("k=0.9", PCA(0.9), 50),
    ]:
        name = f"Stand-in data-centre card, 1,797×64, {options}"
        yield Budget(name, work_of(pca.fit, X, **card).launches, limit, "launches")
    X = generate(32 * 1369, 768).reshape(32, 1369, 768)
    work = work_of(PCA(3, batched=True).fit, X, **card)
    yield Budget("Stand-in data-centre card, 32 of 1,369×768, k=3", work.launches, 330, "launches")

    work = work_of(PCA(20).fit, generate(6000, 6000))
    yield Budget("Stand-in GPU, 6,000×6,000, k=20", work.host_reads, 9, "host reads")

    X = generate(10_000, 768)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    work = work_of(PCA(10, missing="impute").fit, X)
    yield Budget("Stand-in GPU, imputing 10,000×768", work.launches, 4300, "launches")


COUNT_WAITS = """
from tests import emulated_cupy
emulated_cupy.start()

import cupy
from anypca import PCA
from tests.benchmarks.data import generate

X = cupy.asarray(generate({n}, {d}))
PCA({k}).fit(X)  # This probes the device.
before = emulated_cupy.counts().waits
PCA({k}).fit(X)
print(emulated_cupy.counts().waits - before)
"""


def cupy_waits():
    if reason := emulated_cupy.why_unavailable():
        print(f"CuPy's waits are not counted: {reason}.")
        return
    for n, d, k, limit in [(20_000, 256, 16, 8), (256, 20_000, 16, 10), (2000, 2000, 10, 10)]:
        command = [sys.executable, "-c", COUNT_WAITS.format(n=n, d=d, k=k)]
        found = int(subprocess.check_output(command))
        yield Budget(f"Emulated CuPy, {n:,}×{d:,}, k={k}", found, limit, "waits")


COUNT_KERNELS = """
from tests import emulated_cupy
emulated_cupy.start()

from unittest.mock import patch
import cupy
from anypca import PCA
from tests.benchmarks.data import generate
from tests.emulated_cupy import compiler

X = cupy.asarray(generate(1797, 64))
with patch.object(compiler, "build", wraps=compiler.build) as build:
    PCA(10).fit(X)
print(build.call_count)
"""


def cupy_kernels():
    if not emulated_cupy.why_unavailable():
        found = int(subprocess.check_output([sys.executable, "-c", COUNT_KERNELS]))
        yield Budget("A first fit on emulated CuPy, 1,797×64, k=10", found, 22, "kernels")


COUNT_PROGRAMS = """
import jax
from anypca import PCA
from tests.benchmarks.data import generate

events = []
listen = jax.monitoring.register_event_duration_secs_listener
listen(lambda event, *_, **__: events.append(event))
for n in ({n}, {n} + 111):
    X = jax.device_put(generate(n, {d}))
    events.clear()
    PCA({k}).fit(X)
    print(sum(event.endswith("backend_compile_duration") for event in events))
"""


def jax_programs():
    for n, d, k, limit, again in [
        (150, 4, 2, 10, 2),
        (30_000, 200, 10, 18, 6),
        (5000, 1000, 10, 44, 7),
    ]:
        command = [sys.executable, "-c", COUNT_PROGRAMS.format(n=n, d=d, k=k)]
        first, later = map(int, subprocess.check_output(command).split())
        yield Budget(f"A first JAX fit, {n:,}×{d:,}, k={k}", first, limit, "programs")
        yield Budget(f"The same with {n + 111:,} rows", later, again, "programs")


SEND = """
import sys, torch, torch.distributed as dist
from anypca import PCA
from anypca.distributed import all_reduce
from tests.processes import join_group

def sent_on_loopback():
    dist.barrier()
    fields = open("/proc/net/dev").read().split("lo:")[1].split()
    dist.barrier()
    return int(fields[8])

join_group()
pca = PCA(8).partial_fit(torch.randn(int(sys.argv[1]), 512))
before = sent_on_loopback()
all_reduce(pca)
print((sent_on_loopback() - before) // dist.get_world_size())
dist.destroy_process_group()
"""


def traffic():
    """All that crosses the loopback device, with its headers, over the ranks."""
    for ranks, n in product((2, 4), (1000, 100_000)) if sys.platform == "linux" else ():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", SEND, str(n)]
            sent = int(on_ranks(ranks, command, Path(folder) / "meet")[0])
        name = f"Sent by each of {ranks} ranks in `all_reduce`, with {n:,}×512 on each"
        yield Budget(name, sent / 1e6, 2 * 8 * 512**2 / 1e6, "MB")


COUNTS = [stand_in, float64_shares, cupy_waits, cupy_kernels, jax_programs, traffic]
