"""Programs in processes of their own. Ranks meet through a file, on gloo."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

ROOT = Path(__file__).parents[1]


def on_ranks(count, command, meeting_file, seconds=200):
    """Run the command once for each rank, and give what each one printed."""
    shared = os.environ | {
        "INIT_METHOD": meeting_file.as_uri(),
        "WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    }
    processes = [
        subprocess.Popen(
            command, env=shared | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True
        )
        for rank in range(count)
    ]
    try:
        printed = [process.communicate(timeout=seconds)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * count, printed
    return printed


def join_group():
    import torch.distributed as dist

    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    patience = timedelta(seconds=60)  # so that a rank that would hang fails
    dist.init_process_group("gloo", os.environ["INIT_METHOD"], patience, count, rank)
    return rank


def rehearsed(folder, names, selected):
    """The GPU report of these parts on the imitations, all of which must pass."""
    path = folder / "report.md"
    command = [sys.executable, "-m", "tests.gpu_report", *names, "--rehearse"]
    subprocess.run([*command, "-k", selected, "--output", path], cwd=ROOT, check=False)
    report = path.read_text(encoding="utf-8")
    assert all(f"**{name} passed**" in report for name in names), report
    return report
