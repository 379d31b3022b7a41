"""Checks that need several processes or devices, in programs of their own."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from anypca import PCA
from anypca.distributed import all_reduce

from .processes import on_ranks

PYTEST = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
HERE = Path(__file__).parent


def test_three_ranks_on_gloo(tmp_path):
    printed = on_ranks(3, [*PYTEST, HERE / "on_three_ranks.py"], tmp_path / "meet")
    assert all(" passed" in text for text in printed)


def test_four_devices_in_jax():
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
    # The time goes on compiling for each device. JAX's own setting outlasts XLA's flags.
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command, env = (
        [*PYTEST, HERE / "on_four_devices.py"],
        os.environ | quick | {"XLA_FLAGS": flags},
    )
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("name", "kind", "bound", "expected"),
    [
        ("nccl", "cuda", "cuda:3", "cuda:3"),
        ("nccl", "cuda", None, "cuda:1"),
        ("xccl", "xpu", "xpu:3", "xpu:3"),
        ("xccl", "xpu", None, "xpu:1"),
        ("cpu:gloo,cuda:nccl", "cuda", "cuda:3", "cpu"),
        ("undefined", "cuda", None, "cuda:1"),  # `init_process_group` was given no backend.
        ("undefined", "cuda", "cuda:3", "cuda:3"),
    ],
)
def test_a_rank_without_rows_sends_from_its_groups_device(monkeypatch, name, kind, bound, expected):
    group = SimpleNamespace(bound_device_id=bound and torch.device(bound))
    devices, tensor = set(), torch.tensor

    def on_the_cpu(values, dtype, device):
        devices.add(str(device))
        return tensor(values, dtype=dtype)

    answers = {"get_backend": name, "get_rank": 0, "get_world_size": 1, "all_reduce": None}
    answers["get_backend_config"] = "cuda:nccl" if name == "undefined" else name
    for function, answer in answers.items():
        monkeypatch.setattr(torch.distributed, function, Mock(return_value=answer))
    monkeypatch.setattr(getattr(torch, kind), "current_device", lambda: 1)
    monkeypatch.setattr(torch, "tensor", on_the_cpu)
    assert not hasattr(all_reduce(PCA(), group), "mean_")
    assert devices == {expected}
