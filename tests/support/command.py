"""Running the `keepline` command as a user does."""

import json
import os
import pty
import subprocess
import sys

KEEPLINE = [sys.executable, "-P", "-m", "keepline.cli"]


def keepline(*arguments, url=None, stdin=b"", status=0, **environment):
    environment = os.environ | ({"KEEPLINE_URL": url} if url else {}) | environment
    done = subprocess.run([*KEEPLINE, *map(str, arguments)], input=stdin, capture_output=True, env=environment)
    assert done.returncode == status, done.stderr.decode(errors="replace")
    assert b"Traceback" not in done.stderr
    return done


def keepline_json(*arguments, **options):
    return json.loads(keepline(*arguments, **options).stdout)


def on_a_terminal(*arguments, url, columns=250):
    """Everything that the command writes to a terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"KEEPLINE_URL": url, "COLUMNS": str(columns), "TERM": "xterm"}
    with subprocess.Popen([*KEEPLINE, *map(str, arguments)], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        written = b""
        try:
            while chunk := os.read(ours, 65_536):
                written += chunk
        except OSError:
            # Linux reports the other end's closing as an error.
            pass
    os.close(ours)
    return written.decode()
