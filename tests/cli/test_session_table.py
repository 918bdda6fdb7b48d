import shlex
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from keepline.cli import output
from keepline.cli.session_table import print_for_a_pipe, print_for_a_terminal
from keepline.pipeline.queries.fleet import Row

THREAD = "019cad52-7b1e-7c30-9d41-c07be2a85f33"
ROWS = [
    Row("codex", THREAD, 250, steps=124, cost=1.5, title="数据库 " * 24, host="codex", project="/srv" + "/deep" * 30),
    Row("my agent", "it's $HOME", title="Mend it.", host="pi", project=f"{Path.home()}/shop"),
    Row("a", "unknown"),
    Row("a", "no-project", title="Go.", host="pi"),
    Row("a", "no-host", title="Go.", project="/srv"),
]


@pytest.mark.parametrize(("width", "has_every_figure"), [(80, False), (120, True)])
def test_a_terminal_gets_whole_names_that_can_be_pasted_and_no_line_wraps(width, has_every_figure, capsys, monkeypatch):
    monkeypatch.setattr(output, "console", lambda: Console(width=width))
    print_for_a_terminal(ROWS)
    heading, *lines = capsys.readouterr().out.splitlines()
    assert max(map(cell_len, [heading, *lines])) <= width
    assert ("recalls" in heading, "cost" in heading) == (has_every_figure, True)
    assert [shlex.split(line)[:2] for line in lines[::2]] == [[row.agent, row.session] for row in ROWS]
    assert lines[1].endswith("…  (codex in …/deep)")
    assert lines[3::2] == ["  Mend it.  (pi in ~/shop)", "  ?", "  Go.  (pi)", "  Go.  (in /srv)"]


def test_a_pipe_gets_one_line_for_each_session(capsys):
    print_for_a_pipe(ROWS)
    _, *lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[1].split()[-4:]) == (5, ["pi", ROWS[1].project, "Mend", "it."])
