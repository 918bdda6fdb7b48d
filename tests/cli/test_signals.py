import subprocess
import sys

BACKGROUND_JOB = """
import signal
from keepline.cli.signals import treat_sigterm_as_ctrl_c

signal.signal(signal.SIGINT, signal.SIG_IGN)
treat_sigterm_as_ctrl_c()
try:
    signal.raise_signal(signal.SIGTERM)
except KeyboardInterrupt:
    print("cleaned up")
"""


def test_sigterm_interrupts_a_job_that_was_started_with_sigint_ignored():
    done = subprocess.run([sys.executable, "-c", BACKGROUND_JOB], capture_output=True, text=True, check=True)
    assert done.stdout == "cleaned up\n"
