import json

import pytest

from keepline.pipeline.classify.strings import exact_strings
from keepline.pipeline.text.plain import plain, reader_for
from support.messages import session_of, step


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[1;31merror\x1b[0m: \x1b[38;2;1;2;3mx\x1b[m", "error: x"),
        ("\x1b[?25l\x1b[2K\x1b[1Ga\x1b(B\x1b7", "a"),
        ("\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x07", "link"),
        ("10%\r20%\r\ndone", "10%\n20%\r\ndone"),
        pytest.param("a" + "\r" * 300_000 + "b", "a\nb", id="many returns"),
        ("N\x08NAME", "NAME"),
        ('print("\\x1b[31m") [0m', 'print("\\x1b[31m") [0m'),
    ],
)
def test_terminal_codes_go_and_text_stays(text, shown):
    assert plain(text) == shown


def test_escapes_are_undone_in_wrapped_output_only():
    wrapped, code = json.dumps([{"out": '\x1b[31m"é🙂"\nC:\\new'}]), 'print("a\\nb")'
    assert reader_for(wrapped)(wrapped) == '[{"out": ""é🙂"\nC:\\new"}]'
    assert reader_for(code)(code) == code
    file = json.dumps({"scripts": {"lint": 'eslint "src"', "banner": "a\nb"}}, indent=2)
    assert reader_for(file)(file) == file


def test_previews_and_exact_strings_have_no_remains_of_escapes():
    output = "\x1b[36msrc/app.ts\x1b[0m failed"
    part = session_of(step("a", "bash", {"command": "tsc"}, output)).memory.item(2).reading.parts[0]
    assert (part.preview, part.strings) == ("src/app.ts failed", "src/app.ts")
    assert exact_strings(json.dumps({"out": f"x\n{output}\nline_two"})) == ["src/app.ts", "line_two"]
