import io
import sys

from typer.testing import CliRunner

from keepline.cli import output
from keepline.cli.main import app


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


def test_a_text_in_pieces_leaves_the_shell_a_line_of_its_own(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output.print_exact("one ", is_last=False)
    output.print_exact("text")
    output.print_exact("another\n")
    assert capsys.readouterr().out == "one text\nanother\n"


def test_the_list_of_commands_cuts_no_description_short():
    listed = CliRunner().invoke(app, ["--help"]).output.partition("Commands:")[2]
    assert "or another command through keepline." in " ".join(listed.split())
    assert "..." not in listed
