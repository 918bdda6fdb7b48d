import io
import sys

from keepline.cli import output


class BusyTerminal(io.RawIOBase):
    taken = b""

    def writable(self):
        return True

    def write(self, data):
        self.taken += bytes(data[:100])
        return min(len(data), 100)


def test_nothing_is_lost_when_an_unbuffered_terminal_takes_a_part_at_a_time(monkeypatch):
    unbuffered = io.TextIOWrapper(terminal := BusyTerminal(), "utf-8", write_through=True)
    monkeypatch.setattr(sys, "stdout", unbuffered)
    output.buffer_stdout()
    output.say("row " * 1000)
    assert terminal.taken == b"row " * 1000 + b"\n"
