"""Checks that need several processes or devices, in programs of their own."""

import os
import subprocess
import sys
from pathlib import Path

from .processes import on_ranks

PYTEST = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
HERE = Path(__file__).parent


def test_three_ranks_on_gloo(tmp_path):
    printed = on_ranks(3, [*PYTEST, HERE / "on_three_ranks.py"], tmp_path / "meet")
    assert all(" passed" in text for text in printed)


def test_four_devices_in_jax():
    flags = (
        os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
    )
    command, env = (
        [*PYTEST, HERE / "on_four_devices.py"],
        os.environ | {"XLA_FLAGS": flags},
    )
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
