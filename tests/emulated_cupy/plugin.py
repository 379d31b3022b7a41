"""Starts the emulator: `pytest -p tests.emulated_cupy.plugin`.

pytest imports a plugin that is named so before the installed ones, some of which import
CuPy.
"""

from . import start

start()
