"""`keepline export` on a terminal."""

import json
import os
import pty
import subprocess

import pytest

from support.deployment import KEEPLINE, PATIENCE
from support.operating import connected, said


@pytest.mark.slow
def test_a_terminal_gets_the_same_json_without_control_characters(stack, name):
    body = json.dumps(said("\x9b2J \x7f \u202e é"), ensure_ascii=False)
    with connected(stack) as client:
        client.session("coder", name).publish(body.encode())
    command = [*KEEPLINE, "export", "coder", name, "--url", stack.url]
    piped = subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE).stdout.decode()
    screen, terminal = pty.openpty()
    try:
        subprocess.run(command, stdout=terminal, check=True, timeout=PATIENCE)
        shown = b""
        while shown.count(b"\n") < 2:
            shown += os.read(screen, 65536)
    finally:
        os.close(screen)
        os.close(terminal)
    lines = shown.decode().split("\r\n")[:2]
    assert all(line.isprintable() for line in lines) and "é" in lines[1]
    assert list(map(json.loads, lines)) == list(map(json.loads, piped.split("\n")[:2]))
    assert json.loads(lines[1])["body"] == body
