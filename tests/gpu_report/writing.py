"""Running one part, with its output in the report as soon as it is printed."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Report:
    """A Markdown file that is only added to, so that no run loses another's parts."""

    def __init__(self, path):
        self.path = path

    def write(self, text):
        text = text.replace(str(ROOT), ".").replace(str(Path.home()), "~")
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()

    def run(self, name, part, seconds):
        """Add a section for the part, and tell whether it passed in time."""
        self.write(f"\n## {name}: {part.summary}\n\n```text\n")
        start, verdict = time.monotonic(), "was interrupted"
        process = _started(part)
        copier = threading.Thread(target=self._copy, args=[process.stdout])
        copier.start()
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "was cut off"
        finally:
            _end(process)
            copier.join()
            taken = time.monotonic() - start
            self.write(f"\n```\n\n**{name} {verdict}** after {taken:.0f} s.\n")
        return verdict == "passed"

    def _copy(self, output):
        with output:
            for line in output:
                self.write(line)


def _started(part):
    """The checkout's own source comes first, so that nothing need be installed."""
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    env = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(
        part.command,
        cwd=ROOT,
        env=os.environ | env | {"PYTHONIOENCODING": "utf-8"} | part.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )


def _end(process):
    """End its workers too, which would keep the GPU and hold the pipe open."""
    with suppress(ProcessLookupError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.wait()
