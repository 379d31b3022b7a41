"""The GPU report, rehearsed on the imitations. CuPy's parts are with its emulator."""

import subprocess
import sys
import time

import pytest

from .gpu_report.parts import Part, parts
from .gpu_report.writing import ROOT, Report
from .processes import rehearsed

FAILS_THEN_HANGS = """
import subprocess, sys, time

def test_first():
    assert 6 * 7 == 43, "the text of a failure"

def test_second():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    time.sleep(100)
"""


def test_the_parts_on_torch(tmp_path):
    names = ["torch", "torch-times", "torch-sparse", "torch-orders", "torch-sweep"]
    report = rehearsed(tmp_path, names, "test_large_offsets_on_every_route")
    assert "6 passed" in report
    for job in ("fit, ", "torch.bfloat16", "transform, ", "stack, ", "sparse, ", "eigh, float64"):
        assert job in report
    assert "sweep: geometric mean" in report
    for peer in ("under TF32", "plain PCA", "pca_lowrank", "scikit-learn"):
        assert peer in report


@pytest.mark.slow
def test_the_parts_on_jax(tmp_path):
    names = ["jax-float64", "jax-times", "jax-orders"]
    report = rehearsed(tmp_path, names, "test_truncate_equals and None")
    assert "2 passed" in report
    assert "bfloat16" in report


@pytest.mark.slow
def test_the_parts_run_whatever_plugins_are_installed(tmp_path, monkeypatch):
    """pytest-benchmark warns like this under xdist, and warnings are errors here."""
    plugin = "import warnings\ndef pytest_configure(): warnings.warn('I am turned off.')"
    (tmp_path / "intruder.py").write_text(plugin)
    (record := tmp_path / "intruder-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: intruder\nVersion: 1")
    (record / "entry_points.txt").write_text("[pytest11]\nintruder = intruder")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "2 passed" in rehearsed(tmp_path, ["torch"], "test_truncate_equals and None")


@pytest.mark.slow
def test_a_part_that_is_cut_off_keeps_its_failures(tmp_path):
    (tests := tmp_path / "test_it.py").write_text(FAILS_THEN_HANGS)
    command = parts()["torch"].command
    command = [*command[: command.index("--backend")], "-n", "0", "-s", tests]
    path, start = tmp_path / "report.md", time.monotonic()
    assert not Report(path).run("slow", Part("hangs", command, {}), seconds=12)
    assert time.monotonic() - start < 60, "the test's own child was waited for"
    assert "the text of a failure" in path.read_text()
    assert "**slow was cut off**" in path.read_text()


def test_output_is_in_the_file_while_a_part_still_runs(tmp_path):
    path = tmp_path / "report.md"
    waits_for_itself = f"""print(6 * 7)
while "42" not in open({str(path)!r}).read(): pass"""
    part = Part("reads", [sys.executable, "-c", waits_for_itself], {})
    assert Report(path).run("first", part, seconds=20)
    assert not Report(path).run("second", Part("", [sys.executable, "-c", "?"], {}), 20)
    for text in ("first passed", "SyntaxError", "second failed"):
        assert text in path.read_text()


def test_an_unknown_part_is_refused():
    command = [sys.executable, "-m", "tests.gpu_report", "troch"]
    with pytest.raises(subprocess.CalledProcessError) as raised:
        subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "there is no part 'troch'" in raised.value.stderr
