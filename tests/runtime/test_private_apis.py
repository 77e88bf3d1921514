"""Tests that fail if an undocumented behaviour that mldpfs/runtime relies on disappears."""

import subprocess
import sys

EXIT_ORDER = """
import atexit, threading
atexit.register(lambda: print("first handler", exiting.is_set()))
from mldpfs.runtime import executor
from mldpfs.runtime.executor import exiting
executor._stop_workers = lambda: print("stop workers")
atexit.register(print, "last handler")
threading._register_atexit(print, "threading hook")
"""


def test_threading_hook_precedes_atexit_handlers_and_workers_stop_last():
    output = subprocess.run([sys.executable, "-c", EXIT_ORDER], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["threading hook", "last handler", "first handler False", "stop workers"]


def test_pyarrow_registers_its_s3_finalizer_with_atexit():
    program = (
        "import atexit; handlers = []; atexit.register = lambda handler, *_: handlers.append(handler) or handler\n"
        "import pyarrow.fs; assert pyarrow.fs.ensure_s3_finalized in handlers"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
