import base64
import json
import random
import re

import pytest

from keepline.pipeline.assemble.excerpt import excerpt
from keepline.pipeline.text import tokens
from support.messages import prose

ERROR = "\x1b[1;31merror\x1b[0m: libfoo is missing\n"


def shown(text, allowance=1500):
    result = excerpt(text, "7", allowance, "o200k_base")
    assert tokens.count(result) <= allowance
    return result


def varied(name, lines):
    pick = random.Random(name)
    return "".join(" ".join("".join(pick.choices("abcdefgh", k=5)) for _ in range(6)) + "\n" for _ in range(lines))


@pytest.mark.parametrize("wrap", [str, lambda text: json.dumps({"output": text})], ids=["text", "JSON"])
def test_a_coloured_error_line_in_the_middle_is_shown_without_its_colours(wrap):
    result = shown(wrap(varied("before", 900) + ERROR + varied("after", 900)))
    assert "\nerror: libfoo is missing\n" in result and "[0m" not in result


@pytest.mark.parametrize(
    "noise",
    [
        "\x1b[2KDownloading packages {n}%\r",
        "src/m{n}.c:{n}: warning: unused variable 'v{n}' is never read\n",
        "lib/m{n}.py:{n}: DeprecationWarning: this call is going away\n  warnings.warn(\n\n",
    ],
)
def test_lines_that_differ_only_in_numbers_and_names_collapse(noise):
    text = "".join(noise.format(n=n) for n in range(2000)) + "linking with the old flag\n" + noise.format(n=7) * 2000
    result = shown(text)
    assert "linking with the old flag" in result and tokens.count(result) < 400
    cursor = int(re.search(r'"7" with cursor "(\d+)"', result)[1])
    assert text[cursor:].startswith(noise.format(n=4))


@pytest.mark.parametrize("row", ["{n},17.5,2024-01-{n}\n", "src/module_{n}/file.py\n", '  "id": {n},\n'])
def test_rows_of_data_do_not_collapse(row):
    assert shown("".join(row.format(n=n) for n in range(3000))).startswith("".join(row.format(n=n) for n in range(30)))


def test_a_log_too_long_to_compare_whole_still_shows_its_error_and_little_noise():
    noise = "".join(f"checking object {n} of the pack\n" for n in range(40_000))
    result = shown(noise + ERROR + noise)
    assert "libfoo is missing" in result and tokens.count(result) < 400


def test_encoded_data_is_named_and_not_shown():
    blob = base64.b64encode(random.Random(1).randbytes(30_000)).decode()
    note = '[keepline: 40000 characters of encoded data; keepline_expand "7" with cursor "7" has them]'
    assert shown(f"image: {blob}\nsaved") == f"image: {note}\nsaved"


@pytest.mark.parametrize("lines", [900, 40_000])
def test_the_cursor_reads_on_in_the_original_from_where_the_head_ends(lines):
    text = varied("coloured", lines).replace("\n", "\x1b[0m\n") + prose("end", 50)
    head, cursor = re.match(r'(.*?)\[keepline: .*? cursor "(\d+)"', shown(text), re.DOTALL).groups()
    assert text[: int(cursor)].replace("\x1b[0m", "") == head
