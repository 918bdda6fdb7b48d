import re

from hypothesis import given, settings
from hypothesis import strategies as st

from keepline.pipeline.classify.strings import MAX_STRINGS, exact_strings


def test_strings_come_once_in_order_of_first_occurrence():
    text = "Booking QWERTY for parseInput (see https://example.com/a?b=1), in src/a.py and src/a.py, 文档/说明.md"
    expected = ["QWERTY", "parseInput", "https://example.com/a?b=1", "//example.com/a", "src/a.py", "文档/说明.md"]
    assert exact_strings(text) == expected


def test_an_escaped_line_break_is_no_part_of_a_string():
    assert exact_strings('{"output": "one\\nsrc/a.py"}') == ["src/a.py"]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("abAB1_./- \n:@é", max_size=150))
def test_every_run_with_a_digit_a_separator_or_a_hump_is_found(text):
    runs = {run for run in re.findall(r"[A-Za-z0-9_./-]{6,}", text) if re.search(r"[0-9_./]|[a-z][A-Z]", run)}
    assert runs <= set(exact_strings(text))


def test_of_a_huge_text_paths_are_kept_before_numbers_and_none_is_cut():
    words = ["first/path.py", *(str(10**9 + number) for number in range(200_000)), "last/path.py"]
    found = exact_strings(" ".join(words))
    assert (len(found), found[0], found[-1]) == (MAX_STRINGS, "first/path.py", "last/path.py")
    assert set(found) <= set(words)
