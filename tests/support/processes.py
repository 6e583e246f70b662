"""Start real scripts, follow their output, and end them."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "scripts"
TIMEOUT = 180


def command(script, *args):
    return [sys.executable, str(SCRIPTS / script), *map(str, args)]


@contextlib.contextmanager
def started(arguments, **options):
    """A process in a group of its own, which is ended with the block, or by the timeout if it hangs."""
    process = subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )

    def end():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(TIMEOUT, end)
    timer.start()
    try:
        yield process
    finally:
        timer.cancel()
        end()
        process.wait()
        process.stdout.close()


def run_to_end(arguments, **options):
    with started(arguments, **options) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def read_until(process, text, count=1):
    """Follow the output until `count` lines have held `text`. Returns whether they did before it ended."""
    for line in process.stdout:
        count -= text in line
        if count == 0:
            return True
    return False
