"""The conformance suite and a short benchmark on a GPU, written to one file."""

import argparse
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SECONDS = 285  # for each of the two halves, so that the whole stays under ten minutes

SUITE = ["-m", "pytest", "conformance", "-q", "--tb=line", "-n", "3", "--backend"]
SUITES = {"torch-CUDA": [*SUITE, "torch", "--device", "cuda"], "CuPy": [*SUITE, "cupy"]}
BENCHMARK = ["-m", "tests.benchmarks", "--quick", "--on"]
PLACES = ["torch-cuda", "torch-cuda-tf32", "cupy"]


def section(title, command, seconds=SECONDS):
    """A command's output as Markdown, and whether it passed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, timeout=seconds, **pipes)
        output, verdict = done.stdout, "failed" if done.returncode else "passed"
    except subprocess.TimeoutExpired as expired:
        output, verdict = expired.stdout or b"", f"stopped after {seconds} s"
    text = output.decode(errors="replace").replace(str(Path.home()), "~").strip()
    return f"## {title}: {verdict}\n\n```text\n{text}\n```\n", verdict == "passed"


def write(path, suites, benchmark):
    sections = []
    if shutil.which("nvidia-smi"):
        facts = "--query-gpu=name,memory.total,driver_version"
        sections.append(section("GPU", ["nvidia-smi", facts, "--format=csv"], 10))
    with ThreadPoolExecutor() as pool:
        titles = [f"Conformance on {name}" for name in suites]
        commands = [[sys.executable, *each] for each in suites.values()]
        sections += pool.map(section, titles, commands)
    sections.append(section("Benchmark", [sys.executable, *benchmark]))
    texts, passed = zip(*sections, strict=True)
    path.write_text("\n".join(["# anypca on a GPU\n", *texts]), encoding="utf-8")
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="nox -s gpu --", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    output = parser.parse_args().output
    passed = write(output, SUITES, [*BENCHMARK, *PLACES])
    print(f"Wrote {output}. Please send it to us, whatever it says.")
    raise SystemExit(not passed)
