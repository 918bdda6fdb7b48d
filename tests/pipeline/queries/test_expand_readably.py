"""Outlines of long ranges, edits as changes, and pages without escapes."""

import json
import re

import pytest

from keepline.pipeline.text import tokens
from support.messages import FORMATS, assistant, busy_steps, directive, results, session_of, step, user
from support.prompts import pages, raw_bytes


def read(session, ref, **fields):
    return "".join(pages(session, ref, **fields))


def task(number, steps, format="openai-chat"):
    edit = {"file_path": f"/srv/part{number}.py", "old_string": "a", "new_string": "b"}
    work = [event for n in range(steps) for event in step(f"c{number}_{n}", "Edit", edit, "ok", format, text="Hm.")]
    return user(f"Please mend part {number}.", format) + work + assistant(f"Part {number} is mended.", format=format)


def positions_reached(session, ref):
    """Expands every range that an outline names, until single items are listed."""
    for entry in re.findall(r"^\d+(?:-\d+)?", read(session, ref), re.MULTILINE):
        assert entry != ref
        yield from positions_reached(session, entry) if "-" in entry else [int(entry)]


def test_a_long_range_is_its_requests_and_their_outcomes():
    session = session_of(task(1, 20), task(2, 20)[:-1], user("Stop."))
    assert read(session, "1-84").splitlines() == [
        "1-42 user: Please mend part 1.",
        "  20 calls; wrote part1.py",
        "  42 assistant: Part 1 is mended.",
        "43-83 user: Please mend part 2.",
        "  20 calls; wrote part2.py",
        "  82 (while working) assistant: Hm.",
        "84 user: Stop.",
    ]
    assert len(read(session, "1-84", outline=False).splitlines()) == 84


@pytest.mark.parametrize("format", FORMATS)
def test_an_outline_leads_to_every_item_once_and_pages_like_any_text(format):
    session = session_of(task(1, 3, format), task(2, 300, format), task(3, 0, format), task(4, 29, format))
    whole = f"1-{session.record.head}"
    assert list(positions_reached(session, whole)) == list(range(1, session.record.head + 1))
    assert read(session, whole, max_tokens=7) == read(session, whole, max_tokens=90) == read(session, whole)
    assert tokens.count(read(session, whole)) < tokens.count(read(session, whole, outline=False)) / 10


def test_a_request_is_one_entry_however_long_its_work():
    session = session_of(task(1, 100), task(2, 1))
    assert re.findall(r"^\S+", read(session, "1-206"), re.MULTILINE) == ["1-202", "203-206"]


def test_a_range_of_results_alone_still_gets_shorter():
    session = session_of(results([(f"c{n}", "late") for n in range(61)]))
    assert list(positions_reached(session, "1-61")) == list(range(1, 62))


def test_an_outline_tells_nothing_of_what_was_retracted():
    session = session_of(task(1, 2), user("Next."), busy_steps(40), directive("retract", ref="1-6"))
    outline = read(session, "1-80")
    assert "part" not in outline.lower() and "6 removed" in outline


def test_speakers_are_named_in_an_item_a_listing_and_an_outline():
    session = session_of(*([({"role": "user", "name": f"P{n}", "content": "Aye."}, {})] for n in range(70)))
    assert read(session, "2") == "P1: Aye."
    assert "user P1: Aye." in read(session, "1-3") and "user P69: Aye." in read(session, "1-70")


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        (
            "Edit",
            {"file_path": "a.py", "old_string": 'x = "é"\nkeep\ny', "new_string": "x = 2\nkeep\ny\nz"},
            'Edit {"file_path": "a.py"}\n@@\n-x = "é"\n+x = 2\n keep\n y\n+z',
        ),
        (
            "MultiEdit",
            {"file_path": "a.py", "edits": [{"old_string": "a", "new_string": ""}, {"oldText": "c", "newText": "d"}]},
            'MultiEdit {"file_path": "a.py"}\n@@\n-a\n@@\n-c\n+d',
        ),
        ("Write", {"file_path": "a.py", "content": "if a:\n\tb"}, 'Write {"file_path": "a.py"}\ncontent:\nif a:\n\tb'),
        (
            "apply_patch",
            {"input": "*** Update File: a.py\n-a\n+b"},
            "apply_patch\ninput:\n*** Update File: a.py\n-a\n+b",
        ),
        ("Grep", {"pattern": "a\nb"}, 'Grep {"pattern": "a\\nb"}'),
    ],
)
def test_an_edit_expands_to_its_change_and_raw_to_what_was_published(name, arguments, shown):
    session = session_of(assistant("", [("a", name, arguments)]))
    assert read(session, "1") == shown
    assert json.loads(json.loads(raw_bytes(session, "1", 1000))["tool_calls"][0]["function"]["arguments"]) == arguments


@pytest.mark.parametrize("wrap", [str, lambda text: json.dumps({"output": text})], ids=["text", "JSON"])
def test_plain_pages_have_no_escapes_and_the_original_keeps_them(wrap):
    stored = wrap("".join(f"\x1b[32m✓\x1b[0m case {n}\n" for n in range(2000)))
    session = session_of(step("a", "bash", {"command": "npm test"}, stored))
    shown = pages(session, "2", plain=True, max_tokens=500)
    assert "".join(f"✓ case {n}\n" for n in range(2000)) in "".join(shown)
    assert max(map(tokens.count, shown)) <= 500
    assert read(session, "2") == stored
    (hit,) = session.ask("search", query='"✓ case 1500"')["hits"]
    assert "✓ case 1500" in session.ask("expand", ref="2", cursor=hit["cursor"], plain=True, max_tokens=800)["text"]


def test_plain_pages_advance_however_small():
    assert "".join(pages(session_of(user("one two 漢字🙂")), "1", plain=True, max_tokens=1)) == "one two 漢字🙂"
